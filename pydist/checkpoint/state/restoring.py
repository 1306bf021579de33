"""`LoadPlan`: the writes that a load will make on this rank, and how a module's are prepared.

Nothing here changes a live object. Every check comes before any write, so a load that is refused
leaves the run as it was.
"""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from pydist.checkpoint.formats.training_state import MODEL
from pydist.checkpoint.loading import FETCHED_AHEAD_BYTES, prepare_load
from pydist.checkpoint.readers.adapting import lacks_base
from pydist.checkpoint.readers.base import CheckpointReader
from pydist.checkpoint.state.adapters import BASE, require_same_base
from pydist.checkpoint.state.entries.state_dicts import DeferredWrite
from pydist.checkpoint.state.modules import ModuleEntry
from pydist.checkpoint.state.moments import layout_of_wholes
from pydist.checkpoint.state.padding import ModuleTensors, SavedPadding
from pydist.checkpoint.state.saved import SavedState
from pydist.checkpoint.storage.paths import StoredPath
from pydist.core.errors import PydistError, abbreviate
from pydist.core.layouts.engines.megatron import MegatronLayout
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.layouts.naming import absent_tensors, recognise
from pydist.core.models.function import ConfigDifference, refusal
from pydist.core.models.names import SkipPatterns
from pydist.integrations.torch.dtensor import local_tensor
from pydist.integrations.transformers.same_function import check_same_function
from pydist.weights.binding.binding import Weights
from pydist.weights.binding.modules import has_adapters, wrappers_own_buffers


class MatchedModule(NamedTuple):
    """A live module, and what was saved of it."""

    module: ModuleEntry
    saved_weights: CheckpointReader
    is_same_layout: bool
    """Whether every rank has the part of the module that it had at the save."""


class LoadPlan:
    """One rank's list of writes for a load, and the modules that they fill.

    Attributes:
        saved: The state that is loaded.
        skip: What the caller means not to load.
        modules: The modules that have been added, by name.
        writes: To be run in order, once every rank has found that everything fits.
        nbytes: The size of the tensors that they fill.
    """

    def __init__(self, saved: SavedState, rank: int, skip: SkipPatterns) -> None:
        self.saved = saved
        self.rank = rank
        self.skip = skip
        self.modules: dict[str, MatchedModule] = {}
        self.writes: list[DeferredWrite] = []
        self.nbytes = 0
        self._spare_bytes = FETCHED_AHEAD_BYTES
        self._padding = SavedPadding(saved)

    def skips(self, entry_name: str, name: str) -> bool:
        """Whether a pattern matches a name within an entry, with or without the entry's name."""
        return self.skip.matches(name) or self.skip.matches(f"{entry_name}.{name}")

    def _folder_of(self, reader: CheckpointReader) -> StoredPath:
        return min(reader.files).parent if reader.files else self.saved.path

    def add_tensors(
        self,
        reader: CheckpointReader,
        layout: Layout,
        destination: Weights,
        only: list[str] | None = None,
        *,
        entry_name: str = "",
        read_apart: Collection[str] = (),
    ) -> None:
        """Add the write that reads saved tensors into live ones.

        Args:
            reader: The saved tensors.
            layout: The layout of `destination`.
            destination: The live tensors.
            only: The logical tensors to read. By default, all of the layout's.
            entry_name: What a pattern in `skip` may have before a tensor's name.
            read_apart: The saved tensors that another write reads.
        """
        if not index_of(layout).holds(self.rank):
            return
        skip = [*self.skip.patterns, *read_apart]
        skip += [pattern.removeprefix(f"{entry_name}.") for pattern in self.skip.patterns]
        folder = self._folder_of(reader)
        write = prepare_load(
            reader,
            folder,
            layout,
            self.rank,
            destination,
            only,
            skip=skip,
            spare_bytes=self._spare_bytes,
        )
        self.writes.append(write.write)
        self.nbytes += write.nbytes
        self._spare_bytes -= write.fetched_bytes

    def add_padding(self, reader: CheckpointReader, padded: ModuleTensors) -> None:
        """Add the writes that restore the tensors' padding. It must follow their `add_tensors`."""
        is_same_layout = self.modules[padded.module.name].is_same_layout
        folder = self._folder_of(reader)
        self.writes += self._padding.writes(folder, padded, is_same_layout=is_same_layout)

    def add_module(
        self, module: ModuleEntry, allow_different: Collection[str], *, is_same_layout: bool
    ) -> None:
        """Check a module against the saved one, and add the writes that restore all of it."""
        reader = self.saved.module(module.name, has_adapters=has_adapters(module.weights))
        self.modules[module.name] = MatchedModule(module, reader, is_same_layout)
        details = self._module_details(module, is_same_layout=is_same_layout)
        _require_same_function(module, reader, details, allow_different)

        if BASE in details and BASE not in allow_different:
            require_same_base(module, details[BASE])
        has_only_lora = BASE in details or lacks_base(reader)
        only = self._saved_of_lora(module, reader) if has_only_lora else None
        counts = self._add_counts_among_weights(module, reader)
        self.add_tensors(
            reader, module.layout, module.weights, only, entry_name=module.name, read_apart=counts
        )
        self.add_padding(reader, ModuleTensors(module, module.layout, module.bound.found, {}))
        self._add_buffers(module, details.get("buffers", {}), is_same_layout=is_same_layout)
        self._add_extras(module, counts, is_same_layout=is_same_layout)

    def _add_counts_among_weights(self, module: ModuleEntry, reader: CheckpointReader) -> list[str]:
        """Restore the wrappers' own buffers that the files have as weights, and return their names.

        DCP stores `AveragedModel`'s count so, as did pydist up to 0.3.
        """
        stored = reader.headers or {}
        headers = {key: stored[key] for key in wrappers_own_buffers(module.weights) & stored.keys()}
        if headers:
            live = {key: module.bound.extras[key] for key in headers}
            self.add_tensors(reader, layout_of_wholes({self.rank: headers}), live, list(headers))
        return list(headers)

    def _saved_of_lora(self, module: ModuleEntry, reader: CheckpointReader) -> list[str]:
        """The logical tensors in a save of a LoRA alone, which has no base."""
        model = module.layout.model
        saved_names = reader.required_headers(self.saved.path)
        recognised = recognise(model, saved_names)
        absent = set(absent_tensors(model, recognised))
        parameters = (tensor for tensor in module.bound.given if isinstance(tensor, nn.Parameter))
        trained = module.logical_names_in(map(local_tensor, parameters)) - module.frozen_names()

        one_sided = (saved_names.keys() - recognised.values()) | (absent & trained)
        refused = sorted(name for name in one_sided if not self.skips(module.name, name))
        if refused:
            raise PydistError(
                f"{self.saved.path} has only a LoRA, and only one of it and {module.name} trains "
                f"{abbreviate(refused)}; give the peft model that was saved, or name them in skip="
            )
        return [name for name in model.shapes if name not in absent]

    def _module_details(self, module: ModuleEntry, *, is_same_layout: bool) -> dict[str, Any]:
        """The "buffers", "configs", "adapters" and "base" saved beside a module's weights."""
        details: dict[str, Any] = {}
        saved_details = self.saved.details(module.name)
        if saved_details is not None:
            # In another layout, every replica starts from rank 0's buffers, as under DDP.
            details = saved_details.read(self.rank if is_same_layout else 0)

        inner_configs = module.inner_configs() if has_adapters(module.weights) else {}
        if inner_configs and module.name == MODEL and "configs" not in details:
            # Older states have a peft model's config only beside the merged model.
            config = self.saved.module(MODEL, has_adapters=False).config
            details["configs"] = dict.fromkeys(inner_configs, config)
        return details

    def _add_buffers(
        self, module: ModuleEntry, buffers: Mapping[str, Tensor], *, is_same_layout: bool
    ) -> None:
        """Restore the buffers that differed between replicas. The weights' files have only one."""
        if not is_same_layout and isinstance(module.layout, MegatronLayout):
            return  # Megatron's pipeline stages give different layers one name.
        for name, saved in buffers.items():
            live = module.bound.found.get(name)
            if live is None or live.shape != saved.shape:
                continue
            is_unsharded = module.layout.model.shapes.get(name) == tuple(saved.shape)
            if is_same_layout or is_unsharded:
                self.writes.append(partial(live.copy_, saved))

    def _add_extras(
        self, module: ModuleEntry, restored: Collection[str], *, is_same_layout: bool
    ) -> None:
        """Restore the items of its `state_dict` that the layout lacks, such as `_extra_state`."""
        name = module.name
        saved_extras = self.saved.extras(name)
        extras = {
            key: value
            for key, value in saved_extras.read(self.rank).items()
            if not self.skips(name, key)
        }
        if extras and saved_extras.differs_by_rank and not is_same_layout:
            raise PydistError(
                f"{name}'s {abbreviate(extras)} differed between the ranks that saved it, and so "
                "fits no other layout; name it in skip= to keep what the module has"
            )

        live_keys = module.bound.extras if isinstance(module.weights, nn.Module) else {}
        unexpected = [key for key in extras if key not in live_keys]
        if unexpected:
            raise PydistError(
                f"{name} has no place for the saved {abbreviate(unexpected)}; give the module "
                "that was saved, or name it in skip= if that is meant"
            )
        if self.saved.is_native:
            unsaved = [
                key
                for key in module.extras()
                if key not in extras and key not in restored and not self.skips(name, key)
            ]
            if unsaved:
                raise PydistError(
                    f"{name}'s {abbreviate(unsaved)} was not saved; name it in skip= to keep what "
                    "the module has"
                )

        if extras and isinstance(module.weights, nn.Module):
            self.writes.append(partial(module.weights.load_state_dict, extras, strict=False))


def _require_same_function(
    module: ModuleEntry,
    reader: CheckpointReader,
    details: Mapping[str, Any],
    allowed: Collection[str],
) -> None:
    """Refuse a module that would compute another function from the same weights."""
    sides = (f"the state's {module.name}", "the saved one")
    check_same_function(module.config(), reader.config, sides=sides, allow_different=allowed)
    for path, config in module.inner_configs().items():
        saved_config = details.get("configs", {}).get(path)
        inner_sides = (f"the state's {module.name}.{path}", "the saved one")
        check_same_function(config, saved_config, sides=inner_sides, allow_different=allowed)

    # A LoRA's scale is in neither its tensors nor the model's config.
    differences = []
    for adapter, settings in module.adapter_settings().items():
        saved_settings = details.get("adapters", {}).get(adapter, {})
        for key in sorted(settings.keys() & saved_settings.keys()):
            if settings[key] != saved_settings[key] and key not in allowed:
                differences.append(ConfigDifference(key, settings[key], saved_settings[key]))
    if differences:
        raise refusal(differences, sides)
