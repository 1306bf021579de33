"""Learns a model's layout by watching its own loader, without reading or moving any data.

Terms:

- A *loader* is a function that takes a checkpoint's tensors and copies them into a model's weights,
  such as vLLM's `load_weights`. On its way it may slice, fuse, transpose, pad and cast them.
- A *ledger* belongs to one storage, and says where its elements came from. Each *entry* is a
  strided copy into the storage, with the *origin* of the values that were copied.
- A *fault* is whatever made values more than a plain copy, such as a multiplication.

The loader is called once, with tensors on the meta device, under the dispatch mode of `tracer`.
Views run as usual, since their strides say all there is to know. An operation that only places
elements, such as `copy_` or `cat`, is not run: it is entered in the `ledger` of the storage that it
writes. `arrangements` spells such operations out as plain copies. Any other operation marks its
result with a fault. The loader's own arithmetic on real tensors runs for real.

Afterwards `loaders` reads each weight's ledger, and turns its entries into the pieces of a layout.
A fault that reaches a weight is an error that names the tensor and the operation, so a layout is
either exact or refused. `loaders` also undoes whatever the loader changed beside the values.

The geometry of strided copies is pure, and is in `core/geometry/strided_copy.py`.
"""
