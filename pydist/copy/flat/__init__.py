"""The public calls for tensors that live in flat buffers.

A *flat buffer* is a one-dimensional tensor of which many parameters are views. params.py makes
them, for a layout (`allocate`) or for a module (`flatten_module`), at the offsets that a
`BufferSpec` gives.

An *interval* is a half-open range of a tensor's flattened elements, and the *packed* form of a list
of intervals is their contents laid end to end. intervals.py copies to and from that form.
"""
