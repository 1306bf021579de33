"""Which encoding a run has. A new one is a file here, and a line below."""

from pydist.copy.scratch import Scratch
from pydist.reshard.codecs.codec import Encoding
from pydist.reshard.codecs.fp8 import BlockScaled
from pydist.reshard.codecs.run_tensors import RunTensors


def encoding_for(run: RunTensors, scratch: Scratch) -> Encoding:
    return (BlockScaled if run.work.scaling else Encoding)(run, scratch)
