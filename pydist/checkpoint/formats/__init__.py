"""The stored formats as plain data and arithmetic. Nothing here opens a file or imports torch.

The readers and the writers do the I/O, and come here for every decision that needs none:

    file_names.py      the names of the files in a Hugging Face folder
    stored.py          where the tensors lie in its safetensors files
    checkpoint.py      the model that such a folder holds, and how a model is divided into files
    batches.py         how a writer's files are cut into buffers, and those buffers as a layout
    fp8_readers.py     which weights may be block FP8, if other libraries are to read them
    unpickling.py      other libraries' pickles, read without running what they name
    pickles.py         the plain values in those
    training_state.py  the listing of a training state
    versions.py        the manifests of published versions
    urls.py            an object store's URL, and how secrets are kept out of messages

A tensor has a *stored* form, in which `save_pretrained` writes it, and may have another *live*
form in a running model, as stacked experts have. A *table* is a built-in description of a family
of models, which gives a config's tensors without transformers.
"""
