"""Reads checkpoints of every format, as one interface: `CheckpointReader` (base.py).

Terms:
    headers: The shape and dtype of each whole tensor, by the name under which it is stored.
    reading: Which stored tensor stands for each tensor of a model (`Reading`, in
        core/layouts/kinds/unsharded.py). It is unrelated to reading.py.
    chunk: A window of a tensor that is stored on its own, as sharded trainers store theirs. A
        tensor that is stored whole is one chunk.
    stamp: A file's inode, size and time of change, which tell whether it has been written since.
    wave: One of the reshards in which a conversion writes its files, a part at a time.
    entry: One of the modules, optimizers or values in a checkpoint that holds several.

dispatch.py alone decides what a name holds, and gives the reader:

    huggingface.py  safetensors, in a folder, in one file or on the hub
    digests.py      the same, checked against the digests that `save_state` has recorded
    published.py    a `Publisher`'s version, in a folder or a bucket
    dcp.py          torch.distributed.checkpoint
    megatron.py     Megatron's torch_dist; megatron_options.py checks its settings
    verl.py         verl's files of DTensors
    accelerate.py   accelerate's and transformers' file or subfolder for each part of a run
    deepspeed.py    the masters in ZeRO's flat buffers

nearby.py follows a run's folder to its last step, and names the right folder after a near miss.

A reader never puts a tensor together. It maps the files, and describes where each part lies as a
layout, so that a load is a local reshard which touches only the bytes that its rank needs. Opening
a reader reads only headers and imports no torch, which keeps `read_model` (reading.py) quick.

The formats from dcp.py on share `ChunkedReader` (chunked_reader.py), which needs only a tree
(trees.py) of chunked tensors (chunks.py). Most are written by `torch.save`, whose archives are read
by archives.py without running any code from them. These find the chunks of other forms:

    rank_files.py          an archive of DTensors for each rank
    safetensors_shards.py  a safetensors file of shards for each rank
    reshaping.py           slices, joins and flat buffers of chunked tensors
    megatron_buckets.py    the moments in Megatron's flat buckets
    flat_optimizers.py     an optimizer that DCP has flattened

A trainer's tensors are its live module's. adapting.py makes them the plain model's: it merges a
LoRA (lora.py, merged.py), and translates names (translating.py, torchtitan.py).

Files are named by `StoredPath`s, so every reader serves a disk and a bucket alike. In a bucket a
view has no contents until it is fetched (mapping.py). The loader fetches what it copies, and a
reader that looks at values itself gets them from `MappedFiles.whole`, `data` or `tensor`.

To add a format:

1. Write one file with a `FolderReader`, such as `read_verl`. It takes a folder and a `ReadRequest`,
   and returns None for a folder of another format.
2. If the tensors' bytes lie uncompressed in the files, no new class is needed. Say where each lies
   with an `ArchivedTensor`, which suits any file. Wrap that in `ChunkedTensor.of`, and return
   `chunked_reader(...)`. Otherwise subclass `CheckpointReader`.
3. Add the function to `READERS` in dispatch.py. The first row that gives a reader counts.

tests/checkpoint/test_readers.py has a whole small format.
"""
