"""Where checkpoints and published versions are kept: a folder, a bucket or the hub.

Terms:
    storage: One such location, behind the interface `Storage` (base.py).
    key: A file's path within a storage, with "/" between its parts.
    commit: The single step after which readers see a new checkpoint (`Commit`, base.py).
    stamp: A file's inode or tag, size and time, by which a reader notices a save (stamps.py).

lookup.py turns what a user has typed into a storage, or into a `StoredPath` (paths.py), which is
how readers and writers name a file in any storage. `LocalStorage` (local.py) is a folder.
`HubStorage` (hub.py) is a model on the Hugging Face hub, as the hub's client has cached it.

`BucketStorage` (bucket.py) is an object store. clients.py keeps its clients, and network.py chooses
their proxies and keeps secrets out of errors. A bucket has no locks, so saves take a lease
(lease.py). It cannot be mapped either, so maps.py gives its files addresses that are filled by
ranged requests, just before they are read.

history.py reads the list of published versions, and local_copy.py rebuilds a version's tensors.

pending.py tracks this process's background saves, for which every read and every later save waits.

Nothing here imports the readers or the writers.
"""
