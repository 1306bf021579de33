"""The table of codecs, and the choice among them for a run."""

from collections.abc import Iterator

from pydist.core.planning.planner import Planner
from pydist.core.planning.rank_work import RankWork
from pydist.reshard.codecs.blend import BlendCodec
from pydist.reshard.codecs.codec import Codec, CodecRequest, RunTensors
from pydist.reshard.codecs.delta import DeltaCodec
from pydist.reshard.codecs.fp8 import BlockFp8Codec
from pydist.weights.binding.binding import BoundTensors, Weights, bind

CODECS: list[type[Codec]] = [BlendCodec, BlockFp8Codec, Codec]
"""A run takes the first that serves it. The last is the plain cast, which serves any run."""


class CodecSet:
    """One object of each codec, so that each can remember things from run to run."""

    def __init__(self, *, delta: bool = False, staging_bytes: int = 0) -> None:
        self._codecs = [kind() for kind in CODECS]
        if delta:
            self._codecs = [DeltaCodec(codec, staging_bytes) for codec in self._codecs]

    def __iter__(self) -> Iterator[Codec]:
        return iter(self._codecs)

    def bind(
        self, request: CodecRequest, src: Weights | BoundTensors | None, dst: Weights | None
    ) -> RunTensors:
        """Choose a run's codec, find this rank's tensors, and let the codec check them."""
        codec = next(codec for codec in self._codecs if codec.serves(request))
        transform = codec.transform(request)
        work = request.work_for(transform)
        run = RunTensors(work, *bind(work, src, dst), codec, transform)
        codec.check(request, run)
        return run


def bind_once(
    plan: Planner, work: RankWork, src: Weights | None, dst: Weights | None
) -> RunTensors:
    """Bind a rank's tensors for a single run with no options, outside any `Runner`."""
    return CodecSet().bind(CodecRequest(plan, work_for=lambda _: work), src, dst)
