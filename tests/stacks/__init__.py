"""Other engines, versions and frameworks. Each is installed in a folder of its own, by `make`."""

import os
import sys
import warnings
from pathlib import Path
from unittest import mock


def site(stack):
    """It goes in front of this environment's packages. None is this environment's own vLLM."""
    if stack is None:
        return []
    folder = Path(sys.prefix, "stacks", stack)
    assert (folder / ".ready").exists(), f"run `make stacks STACKS={stack}`"
    return [str(folder)]


def environment(stack):
    offline = {"DO_NOT_TRACK": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    return offline | {"PYTHONPATH": os.pathsep.join(site(stack))}


def use_without_ray(stack):
    """In a process of its own. Starting Ray would ask a cloud's metadata addresses."""
    sys.path[:0] = site(stack)
    warnings.simplefilter("ignore")
    import ray
    import torch

    vars(torch.jit).setdefault("script", lambda function: function)
    ray.init = ray._private.worker.init = mock.Mock(
        side_effect=AssertionError("Ray must not start")
    )
