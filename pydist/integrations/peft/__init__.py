"""peft: a model that has adapters, as the plain model that computes the same or as its LoRA.

Terms:

- The *base* is the model, or the layer, that an adapter was added to.
- To *merge* is to add an adapter's effect to its base's weights.

An engine or a checkpoint wants plain weights, but the trainer must go on with its adapters apart.
So `merging` never changes the user's model. It copies the tree of modules, and replaces each
adapted layer in the copy with its base, which gets new weights. Other tensors are shared.

A layer takes one of two ways. `lora` merges plain LoRA shard by shard, and gathers only the
thin factors, of many layers at once. For any other method, peft itself merges a whole copy of the
layer, which is slower and warns. Before either, `dequantizing` turns a quantised base into a plain
one.

`adapter` gives the other view, in which the base is left out and nothing is computed.
"""
