"""The table of transports. A new one is a file in this folder, a `Route`, and an entry below."""

from pydist.core.planning.routing import Route
from pydist.reshard.transports.cuda_ipc import CudaIpc
from pydist.reshard.transports.gloo import Gloo
from pydist.reshard.transports.nccl import Nccl
from pydist.reshard.transports.shared_memory import SharedMemory
from pydist.reshard.transports.transport import StagedTransport

_KINDS: tuple[type[StagedTransport], ...] = (SharedMemory, CudaIpc, Gloo, Nccl)
TRANSPORTS: dict[Route, type[StagedTransport]] = {kind.route: kind for kind in _KINDS}
