"""What every encoding is. This one changes each value by itself, as casts and blends do."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from pydist.copy.checksums import checksums
from pydist.copy.copier import Copier
from pydist.copy.memory import Memory
from pydist.copy.scratch import Scratch
from pydist.core.errors import PydistError
from pydist.core.geometry.views import Ints, Views
from pydist.core.planning.rank_work import Flow
from pydist.core.planning.transforms import Transform
from pydist.reshard.codecs.run_tensors import RunTensors


class Exchange(NamedTuple):
    """Tensors on the host, by peer. One exchange may tell the sizes of the next."""

    sends: Mapping[int, Tensor]
    receives: Mapping[int, Tensor]


class Copies(Protocol):
    def run(self, src: Memory, dst: Memory, transform: Transform = ...) -> None: ...


class Encoding:
    """One rank's part. It serves every run with the signature of the one that it was made for."""

    exchanges = 0
    """How many `prepare` yields."""

    def __init__(self, run: RunTensors, scratch: Scratch) -> None:
        self.scratch = scratch

    def prepare(self, run: RunTensors) -> Iterator[Exchange]:
        """Whatever comes before the first write. Until its last exchange it may refuse the run."""
        return iter(())

    def reader(
        self, views: Sequence[Views], memories: tuple[Memory, Memory], transform: Transform
    ) -> Copies:
        """Copies out of a source. `views` are those of the two sides, and any places."""
        return Copier((views[0], views[1]), memories, self.scratch, transform)

    def checksums(self, flow: Flow, memory: Memory) -> Ints:
        """Of each transfer's values as they travel."""
        return checksums(flow.views, memory, flow.origin, flow.wire, self.scratch)


def prepare_here(ranks: Mapping[int, Iterator[Exchange]]) -> None:
    """Carry out the preparations of ranks that all live in this process."""
    while True:
        exchanges = {}
        for rank, steps in ranks.items():
            try:
                exchanges[rank] = next(steps)
            except StopIteration:
                continue
            except PydistError as error:
                raise PydistError(f"on rank {rank}, {error}" if len(ranks) > 1 else error) from None
        if not exchanges:
            return
        for rank, exchange in exchanges.items():
            for peer, tensor in exchange.receives.items():
                if peer in exchanges:
                    tensor.copy_(exchanges[peer].sends[rank])
