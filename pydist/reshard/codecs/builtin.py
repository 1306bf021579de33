"""Which encoder a run has."""

from pydist.copy.scratch import Scratch
from pydist.reshard.codecs.codec import Encoder, RunTensors
from pydist.reshard.codecs.fp8 import BlockFp8Encoder


def encoder_for(run: RunTensors, scratch: Scratch) -> Encoder:
    return BlockFp8Encoder(run, scratch) if run.work.scaling else Encoder(run, scratch)
