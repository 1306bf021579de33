"""Where checkpoints and published versions are kept: a folder, a bucket or the hub.

Terms:
    storage: One such location, behind the interface `Storage` (base.py).
    key: A file's path within a storage, with "/" between its parts.
    commit: The single step after which readers see a new checkpoint (`Commit`, base.py).
    stamp: A file's inode, size and time, by which a reader notices a save (stamps.py).

lookup.py turns what a user has typed into a storage. `LocalStorage` (local.py) is a folder.
`BucketStorage` (bucket.py) is an object store, and network.py chooses its proxies and keeps its
secrets out of errors. `HubStorage` (hub.py) is a model on the Hugging Face hub, as the hub's client
has cached it.

Any storage can list, read and write whole files, which is all that publishing needs. history.py
reads the list of published versions through those calls. A save also streams its shards, and a load
maps them into memory. Only a folder can do either today, so a save to a URL is refused, and a hub
model is downloaded before it is read. A mapped file is named by its `Path`, and local.py has the
functions that open one.

pending.py tracks this process's background saves, for which every read and every later save waits.

Nothing here imports the readers or the writers.
"""
