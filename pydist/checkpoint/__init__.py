"""Weights on disks and in buckets: saving, loading, converting, training states and publishing.

Terms:
    checkpoint: A model's weights in files. pydist reads several formats, and writes one: a
        Hugging Face folder of safetensors shards, with an index and a config.
    training state: A checkpoint together with the optimizers and all else that resumes a run.
    version: One of the sets of weights that a `Publisher` has put in its place, as a whole
        checkpoint (an *anchor*) or as a patch on the version before.
    stray: A stored tensor for which the model that is being loaded has no place.

A checkpoint's files are a layout like any other, so every call here is a reshard. A save reshards
from the ranks' tensors into their write buffers. A load reshards from mapped files into one rank's
tensors. A conversion reshards from mapped files into write buffers. None gathers a whole model.

The calls that a user makes are at the top:

    saving.py      `save_checkpoint`
    loading.py     `load_checkpoint`. It uses agreement.py to keep the ranks on one version,
                   strays.py to judge unused tensors, and readers/pretrained.py for names that
                   only transformers knows.
    converting.py  `pydist convert`. carrying.py chooses the files that it copies as they are.
    state/         `save_state` and `load_state`
    publishing/    `Publisher`

They stand on four packages, each of which imports only those listed before it:

    formats/       the stored formats, as pure data
    storage/       `Storage`, for a folder, a bucket or the hub; and the `Commit` interface
    readers/       `CheckpointReader`, for each format; and the dispatch that chooses one
    writers/       the review, the shards and the commit of a Hugging Face folder

Two promises hold throughout. A save that fails or is killed leaves the old checkpoint whole. A load
gets all of one save or is refused, even while another process saves to the same folder.
"""
