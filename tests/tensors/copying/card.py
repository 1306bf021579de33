"""The host as a stand-in for a GPU. All but the launch and the streams is the real code."""

import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from pydist.tensors.copying import compiler, kernels
from pydist.tensors.copying.crossing import is_sound
from pydist.tensors.copying.launchers import Kernels
from pydist.tensors.copying.memory import Memory, spans_of

HOST = Path(__file__).with_name("host_cuda")
FLAGS = ["-std=c++17", "-O1", "-fno-strict-aliasing", "-ffp-contract=off", f"-I{HOST}"]
CARD = torch.device("cpu", 0)


class HostKernels(Kernels):
    def __init__(self, folder, sources=compiler.SOURCES):
        command = ["g++", *FLAGS, "-shared", "-fPIC", "-xc++", sources / "copy.cu"]
        subprocess.run([*command, "-o", folder / "kernels.so"], check=True)
        super().__init__(folder / "kernels.so")
        self.launches = []

    def _run(self, name, tables, *arguments):
        self.launches.append(name)
        self.launch(name, *arguments, 0)


@contextmanager
def on_card(found, is_there=lambda tensor: True):
    """`found` is the card's kernels, or why it has none. `is_there` picks its tensors."""
    make = Memory.__init__

    def relabel(self, tensors, **options):
        # Staging is where it was asked for, which a CPU tensor does not remember.
        if tensors and "streamed" not in options:
            devices = tuple(CARD if is_there(t) else t.device for t in tensors)
            options["spans"] = replace(spans_of(tensors), devices=devices)
        make(self, tensors, **options)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(kernels, "_trusted", return_value=found))
        stack.enter_context(mock.patch.object(kernels, "_warn_once"))
        assert isinstance(found, str) or is_sound(CARD)
        stack.enter_context(mock.patch.object(Memory, "__init__", relabel))
        yield
