"""A model as a list of tensors. Only this package knows architectures, and it knows no layout.

A *logical tensor* is one whole, unsharded tensor, under the name that `save_pretrained` gives it.
An *alias* is a second name for the same tensor, as a tied head is for the embedding. The *live*
tensors are those that a running module holds, which transformers may have fused or renamed.

`ModelSpec` (`spec.py`) is the public description. Its `structure` derives the logical tensors in
one of three ways:

    Decoder     From a `Family`, which gives each module of an architecture a role, and from the
                sizes in a config. Roles are what the vLLM and Megatron layouts need. (`decoder.py`,
                `family.py`, `families/`)
    Listing     From a plain list of shapes, which serves any model. (`listing.py`)
    Converted   A listing that also knows how its tensors make up the live ones. (`converted.py`)

The rest of pydist does not care which. It asks for `catalog_of(model)`, which lists and numbers the
tensors and matches patterns against their names (`catalog.py`).

The other files each serve one topic:

    config.py      A Hugging Face config as plain JSON values.
    function.py    Whether two configs compute the same function of the same weights.
    names.py       Names with and without what wrappers such as DDP add, and `skip=` patterns.
    block_fp8.py   The one quantisation that pydist knows, and how a config states it.
    quantized.py   A model's tensors in that quantisation, as codes and scales.
"""
