"""Scales of activations and of the KV cache, which a quantised engine has and no trainer does.

They are read from the engine's own checkpoint, since kernels change them and a sleep loses them.
"""

import re
from contextlib import suppress

from torch import Tensor

from pydist.core.errors import PydistError
from pydist.shell.checkpoints.folder import file_names, read_tensors, weights_file
from pydist.shell.checkpoints.hub import local_path, locate
from pydist.shell.checkpoints.mapping import mapped

OF_INPUTS = re.compile(r"[._]input_(global_scale|scale|zero_point)$")
CALIBRATED = re.compile(rf"{OF_INPUTS.pattern}|\.(q|k|v|kv|prob|output)_(scale|zero_point)$")


def calibration_in(place: str, revision: str | None) -> dict[str, Tensor]:
    """Empty if there is no checkpoint to read, as beside `--load-format dummy`."""
    with suppress(PydistError):
        folder = local_path(place) or locate(place, weights=False, revision=revision)
        if file := weights_file(folder, file_names(folder), None):
            stored = {name: x for name, x in read_tensors(file).items() if CALIBRATED.search(name)}
            return {name: tensor.clone() for name, tensor in mapped(stored).items()}
    return {}
