"""Reads a folder in which each part of a run has a file or a subfolder of its own.

accelerate's `save_state` writes such a folder, and so does transformers' Trainer. transformers'
`save_pretrained(distributed_checkpoint=True)` writes the model of one, and its
`save_optimizer_distributed` the optimizer.

A part is a DCP subfolder, one archive of `torch.save`, or an archive for each rank. Where a run has
several of a kind, the first is called "model" or "optimizer", and the next "model_1".
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

from pydist.checkpoint.formats.adapters import ADAPTER_WEIGHTS
from pydist.checkpoint.formats.file_names import INDEX, SINGLE, distributed_shards
from pydist.checkpoint.readers.archives import parsing
from pydist.checkpoint.readers.base import ReadRequest
from pydist.checkpoint.readers.chunked_reader import ChunkedReader, chunked_reader
from pydist.checkpoint.readers.dcp import DcpFolder, has_dcp
from pydist.checkpoint.readers.deepspeed import NO_OPTIMIZER
from pydist.checkpoint.readers.huggingface import read_folder, read_json
from pydist.checkpoint.readers.rank_files import optimizer_in, read_merged
from pydist.checkpoint.readers.safetensors_shards import (
    as_chunked,
    count_writers,
    read_distributed,
)
from pydist.checkpoint.readers.trees import (
    GENERATORS,
    LazyValue,
    StateTree,
    is_optimizer,
    module_in,
    module_tensors,
    node_at,
    nodes_of,
    tensors_in,
)
from pydist.checkpoint.storage.paths import StoredPath
from pydist.core.errors import PydistError

_PART = re.compile(
    r"(pytorch_model_fsdp|optimizer|scheduler|scaler|sampler|dl_state_dict|custom_checkpoint)"
    r"(?:_([0-9]{1,6}))?(?:_rank([0-9]{1,7}))?(\.bin|\.pt|\.pkl|)"
)
"""The groups are the kind, its number, the rank that has written the file, and its suffix."""
_FURTHER_MODEL = re.compile(r"model_[0-9]{1,6}\.safetensors")
_ENTRY_NAMES = {"pytorch_model_fsdp": "model", "dl_state_dict": "dataloader"}
_GENERATOR_FILES = ("random_states_{}.pkl", "rng_state_{}.pth", "rng_state.pth")
_GENERATOR_NAMES = {
    "torch_manual_seed": "cpu",
    "numpy_random_seed": "numpy",
    "random_state": "random",
    "torch_cuda_manual_seed": "cuda",
    "python": "random",
}
"""Our name for each generator that accelerate or the Trainer calls otherwise."""
_TRAINER_STATE = "trainer_state.json"


def read_accelerate(folder: StoredPath, request: ReadRequest) -> ChunkedReader | None:
    """The reader for such a folder. For a model alone, a plain Hugging Face one counts first."""
    names = folder.names(hidden=True)
    parts = _parts_in(folder, names)
    shards = [folder / name for name in distributed_shards(names)]
    has_plain_model = SINGLE in names or INDEX in names
    has_state = bool(parts) or has_dcp(names) or _TRAINER_STATE in names
    run = _Run(folder)
    if shards:  # As in `from_pretrained`, they count before a plain model.
        run.tree["model"] = read_distributed(shards, request)
        run.files.update(shards)
        run.size = count_writers(names)
    elif has_plain_model and not (request.wants_state and has_state):
        return None
    elif "model" not in parts:
        if has_plain_model:
            run.add_safetensors("model", folder)
        elif ADAPTER_WEIGHTS in names and request.wants_state and has_state:
            run.add_safetensors("model", folder / ADAPTER_WEIGHTS)
        else:
            return None

    for name in filter(_FURTHER_MODEL.fullmatch, names):
        run.add_safetensors(name.removesuffix(".safetensors"), folder / name)
    for name, paths in parts.items():
        if name.startswith("model") and name not in run.tree:
            run.add_module(name, paths)
    if request.wants_state:
        run.add_state(names, parts)

    return chunked_reader(folder, run.files, tensors_in(run.tree["model"]), run.tree_of, run.size)


def _parts_in(folder: StoredPath, names: Sequence[str]) -> dict[str, list[StoredPath]]:
    """Each part's subfolder or files, in the order of their ranks, by the name of its entry."""
    by_rank: dict[str, dict[int, StoredPath]] = {}
    for name in names:
        match = _PART.fullmatch(name)
        if match is None:
            continue
        kind, number, rank, suffix = match.groups()
        if not suffix and kind not in ("pytorch_model_fsdp", "optimizer"):
            continue
        entry = _ENTRY_NAMES.get(kind, kind)
        if int(number or 0) or kind == "custom_checkpoint":
            entry += f"_{int(number or 0)}"
        paths = by_rank.setdefault(entry, {})
        other = paths.setdefault(int(rank or 0), folder / name)
        if other.name != name:
            paths[-len(paths)] = folder / name  # It is refused if this part is ever read.
    return {entry: [paths[rank] for rank in sorted(paths)] for entry, paths in by_rank.items()}


class _Run:
    """The parts of a folder that have been added so far."""

    def __init__(self, folder: StoredPath) -> None:
        self._folder = folder
        self.tree: StateTree = {}
        self.files: set[StoredPath] = set()
        self.size = 1
        self._read_generators: Callable[[int], StateTree] = lambda rank: {}

    def tree_of(self, rank: int) -> StateTree:
        return self.tree | self._read_generators(rank)

    def _add_files(self, paths: Sequence[StoredPath]) -> None:
        if len(paths) > 1 and not all("_rank" in path.name for path in paths):
            raise PydistError(
                f"{self._folder} has both {paths[0].name} and {paths[-1].name}, which are of two "
                "saves; remove the older one"
            )
        self.size = max(self.size, len(paths))
        self.files.update(path for path in paths if path.suffix)

    def _dcp_tree(self, subfolder: StoredPath) -> StateTree:
        dcp_folder = DcpFolder(subfolder)
        self.files |= dcp_folder.files
        self.size = max(self.size, dcp_folder.size)
        return dcp_folder.tree_of(0)

    def add_safetensors(self, name: str, path: StoredPath) -> None:
        """Add the module in a Hugging Face folder, or in one file."""
        _, stored = read_folder(path)
        self.tree[name] = as_chunked(stored or {})
        self.files.update(tensor.file for tensor in (stored or {}).values())

    def add_module(self, name: str, paths: Sequence[StoredPath]) -> None:
        self._add_files(paths)
        if paths[0].suffix:
            state_dict = read_merged(paths)
            module_tensors(state_dict, paths[0])
        else:
            tree = self._dcp_tree(paths[0])
            keys, _ = module_in(tree, "model", paths[0])
            state_dict = node_at(tree, keys)
        self.tree[name] = state_dict

    def add_state(self, names: Sequence[str], parts: Mapping[str, Sequence[StoredPath]]) -> None:
        """Add all but the modules."""
        if has_dcp(names):
            self.tree = self._dcp_tree(self._folder) | self.tree
        for name, paths in parts.items():
            if name.startswith("model"):
                continue
            self._add_files(paths)
            if not name.startswith("optimizer"):
                self.tree[name] = LazyValue(partial(read_merged, paths), paths[0].size())
            elif paths[0].suffix:
                self.tree[name] = optimizer_in(paths)
            else:
                self.tree[name] = self._dcp_optimizer(paths[0])
        if "latest" in names:  # The Trainer has left the optimizer to DeepSpeed.
            self.tree.setdefault("optimizer", NO_OPTIMIZER)
        if _TRAINER_STATE in names:
            progress = read_json(self._folder / _TRAINER_STATE)
            self.tree |= {key: progress[key] for key in ("global_step", "epoch") if key in progress}
        self._add_generators(names)

    def _dcp_optimizer(self, subfolder: StoredPath) -> Any:
        optimizers = [node for _, node in nodes_of(self._dcp_tree(subfolder)) if is_optimizer(node)]
        if len(optimizers) != 1:
            raise PydistError(f"{subfolder} has {len(optimizers)} optimizers, and should have one")
        return optimizers[0]

    def _add_generators(self, names: Sequence[str]) -> None:
        for pattern in _GENERATOR_FILES:
            count = sum(bool(re.fullmatch(pattern.format(r"\d+"), name)) for name in names)
            if count:
                self.size = max(self.size, count)
                self._read_generators = cache(partial(_generators_of, self._folder, pattern))
                return


def _generators_of(folder: StoredPath, pattern: str, rank: int) -> StateTree:
    """A rank's global generators, and accelerate's count of steps towards an accumulation."""
    file = folder / pattern.format(rank)
    saved = read_merged([file])
    tree = {}
    with parsing(file):
        for key, state in saved.items():
            name = f"rng.{_GENERATOR_NAMES.get(key, key)}"
            if name == "rng.cuda" and isinstance(state, list):
                state = state[rank % len(state)]  # It has a state for each device of its host.
            if name in GENERATORS:
                tree[name] = state
        if "step" in saved:
            tree["accelerator.step"] = saved["step"]
    return tree
