"""Which encoding a run has. A new one is a file here, and a line below."""

from pydist.tensors.copying.scratch import Scratch
from pydist.tensors.encodings.encoding import Encoding
from pydist.tensors.encodings.fp8 import BlockScaled
from pydist.tensors.weights.run_tensors import RunTensors


def encoding_for(run: RunTensors, scratch: Scratch) -> Encoding:
    return (BlockScaled if run.work.scaling else Encoding)(run, scratch)
