"""Transports: the code for each route between two ranks.

| route | file | serves |
|---|---|---|
| direct pull | `direct_read.py` | One host, where the receiver can map the sender's tensors |
| CUDA IPC | `cuda_ipc.py` | GPUs of one host, through staging buffers that both ends map |
| NCCL | `nccl.py`, `proxy.py` | Any two GPUs, by messages |
| shared memory | `shared_memory.py` | One host, through staging buffers that both ends map |
| gloo | `gloo.py` | Any two ranks, by messages through host memory |

`topology.py` finds where the ranks are, and lists each link's routes with the best first. A link
takes the first that can be set up, and a warning gives the *setback* if that is not the best.

Every transport is a `Transport`, of one of two kinds. A `DirectTransport` reads the sender's own
tensors, so it has no staging and no rounds, and it claims its links first. A `StagedTransport`
moves the other links' streams through staging buffers. `transport.py` numbers the calls of each.

Patches are *host messages*: bytes in host memory, whose sizes are known only as they are made. They
take the first of their link's routes that carries such messages. Of the routes above only gloo
does. Patches travel while an engine generates and holds no staging, and NCCL's kernels could then
deadlock with the engine's own.

To add a transport, give it a `Route` in `core/planning/routing.py`, and say there which pairs of
ranks it serves. Then subclass one of the two kinds in a new file, and list it in `builtin.py`.
"""
