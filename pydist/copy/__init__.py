"""Moves and converts the bytes of tensors within one process, on the CPU and on GPUs.

The rest of pydist describes a copy as two `Views`, which name buffers by number and hold no
address. This package compiles such a description once, and then runs it on any tensors that have
the same devices and strides.

Terms:

- A *buffer* is a tensor's bytes, from its first to its last. A `Memory` is a list of buffers.
- An *engine* is native code that runs a whole table of copies in one call: rust/copy/ on the CPU,
  and the kernels of csrc/ on NVIDIA GPUs. Both give the same bits.
- The *fallback* does the same in torch operations, for a device that has no engine.
- *Scratch* is the bounded memory that a copy needs beside its two ends.

How it works:

`memory.py` is the only place that takes a tensor's address, and it refuses tensors whose values
are not simply their bytes. A `Copier` (copier.py) applies the tensors' real strides to its views,
and sorts the copies by devices and dtypes. Those within one device become a `CopyTable`
(table.py). Those between the host and a GPU go through a ring of pinned slots. Whatever is left,
such as float64 or a copy between two GPUs, is gathered into scratch and converted by torch.

The kernels are built on first use (compiler.py), called through ctypes (launchers.py), and
compared with the CPU's engine on each device (self_check.py) before kernels.py hands them out.

Other work on views uses the same engines: block FP8 (scaler.py), checksums (checksums.py), writing
single words (scatter.py), and noticing that tensors were overwritten (sampling.py). low_rank.py
merges a LoRA. storage.py allocates and maps memory, pinning.py keeps it in place, and flat/ has
the public calls.
"""
