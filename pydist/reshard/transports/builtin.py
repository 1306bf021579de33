"""The transport of each route that has lanes.

A new one is a file here, an entry below, and a `Route`.
"""

from pydist.core.planning.routing import Route
from pydist.reshard.transports.cuda_ipc import CudaIpc
from pydist.reshard.transports.gloo import Gloo
from pydist.reshard.transports.nccl import Nccl
from pydist.reshard.transports.shared_memory import SharedMemory
from pydist.reshard.transports.transport import Transport

_KINDS: tuple[type[Transport], ...] = (SharedMemory, CudaIpc, Gloo, Nccl)
TRANSPORTS: dict[Route, type[Transport]] = {kind.route: kind for kind in _KINDS}
