"""Prepares the writes that restore a rank's modules. All checks come before any write."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from pydist.checkpoint.formats.training_state import MODEL
from pydist.checkpoint.loading import prepare_load
from pydist.checkpoint.readers.contents import CheckpointReader
from pydist.checkpoint.state.modules import Placed
from pydist.checkpoint.state.padding import SavedPadding
from pydist.checkpoint.state.saved import Own, Saved
from pydist.core.errors import PydistError, some
from pydist.core.layouts.engines.megatron import MegatronLayout
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.models.function import Difference, refusal
from pydist.core.models.skipping import Skip
from pydist.integrations.transformers.same_function import check_same_function
from pydist.weights.binding.binding import Weights
from pydist.weights.binding.modules import has_adapters


class Restorer:
    """One rank's list of writes for a load, and the modules that they fill.

    Attributes:
        saved: The state that is loaded.
        skip: What the caller means not to load.
        modules: By name, each live module and its saved weights.
        writes: To be run in order, once every rank has found that everything fits.
    """

    def __init__(self, saved: Saved, rank: int, skip: Skip) -> None:
        self.saved = saved
        self.rank = rank
        self.skip = skip
        self.modules: dict[str, tuple[Placed, CheckpointReader]] = {}
        self.writes: list[Callable[[], object]] = []
        self._padding = SavedPadding(saved)
        self._in_saved_layout: set[str] = set()

    def skips(self, owner: str, name: str) -> bool:
        """A pattern may give a tensor's name with or without that of its entry."""
        return self.skip.matches(name) or self.skip.matches(f"{owner}.{name}")

    def _folder_of(self, contents: CheckpointReader) -> Path:
        return min(contents.files).parent if contents.files else self.saved.path

    def fill(
        self,
        contents: CheckpointReader,
        layout: Layout,
        into: Weights,
        only: list[str] | None = None,
        *,
        owner: str = "",
    ) -> None:
        """Read saved tensors into live ones. A pattern in `skip` may begin with their `owner`."""
        if not index_of(layout).holds(self.rank):
            return
        patterns = self.skip.patterns
        skip = [*patterns, *(pattern.removeprefix(f"{owner}.") for pattern in patterns)]
        folder = self._folder_of(contents)
        self.writes.append(prepare_load(contents, folder, layout, self.rank, into, only, skip=skip))

    def pad(
        self,
        contents: CheckpointReader,
        placed: Placed,
        layout: Layout,
        tensors: Mapping[str, Tensor],
        firsts: Mapping[str, int],
    ) -> None:
        """Follows the `fill` of a module's weights, or of one of their moments."""
        is_same = placed.name in self._in_saved_layout
        folder = self._folder_of(contents)
        self.writes += self._padding.writes(
            folder, placed, layout, tensors, firsts, is_same=is_same
        )

    def module(self, placed: Placed, allow_different: Collection[str], *, is_same: bool) -> None:
        """`is_same` says that every rank has the part of the module that it had."""
        contents = self.saved.module(placed.name, has_adapters=has_adapters(placed.weights))
        self.modules[placed.name] = placed, contents
        if is_same:
            self._in_saved_layout.add(placed.name)

        # In another layout, every replica starts from rank 0's buffers, as under DDP.
        saved_details = self.saved.details(placed.name)
        details = saved_details.read(self.rank if is_same else 0) if saved_details else {}
        inner_configs = placed.inner_configs() if has_adapters(placed.weights) else {}
        if inner_configs and placed.name == MODEL and "configs" not in details:
            # Older states have a peft model's config only beside the merged model.
            config = self.saved.module(MODEL, has_adapters=False).config
            details |= {"configs": dict.fromkeys(inner_configs, config)}
        _require_same_function(placed, contents, details, allow_different)

        self.fill(contents, placed.layout, placed.weights, owner=placed.name)
        self.pad(contents, placed, placed.layout, placed.bound.found, {})
        self._buffers(placed, details.get("buffers", {}), is_same=is_same)
        self._extras(placed, is_same=is_same)

    def _buffers(self, placed: Placed, buffers: Mapping[str, Tensor], *, is_same: bool) -> None:
        """Those that differed between replicas, of which the weights' files have only one."""
        if not is_same and isinstance(placed.layout, MegatronLayout):
            # Its stages give different layers one name.
            return
        for name, saved in buffers.items():
            live = placed.bound.found.get(name)
            is_whole = placed.layout.model.shapes.get(name) == tuple(saved.shape)
            if live is not None and live.shape == saved.shape and (is_same or is_whole):
                self.writes.append(partial(live.copy_, saved))

    def _extras(self, placed: Placed, *, is_same: bool) -> None:
        """Entries of the module's `state_dict` that its layout lacks, such as `_extra_state`."""
        owner, module = placed.name, placed.weights
        extras = self.saved.extras(owner)
        saved = {x: its for x, its in extras.read(self.rank).items() if not self.skips(owner, x)}

        if saved and extras.differs and not is_same:
            raise PydistError(
                f"{owner}'s {some(saved)} differed between the ranks that saved it, and so fits "
                "no other layout; name it in skip= to keep what the module has"
            )
        places = placed.bound.extras if isinstance(module, nn.Module) else {}
        lost = [name for name in saved if name not in places]
        if lost:
            raise PydistError(
                f"{owner} has no place for the saved {some(lost)}; give the module that was "
                "saved, or name it in skip= if that is meant"
            )
        if isinstance(self.saved, Own):
            unsaved = [x for x in placed.extras() if x not in saved and not self.skips(owner, x)]
            if unsaved:
                raise PydistError(
                    f"{owner}'s {some(unsaved)} was not saved; name it in skip= to keep what the "
                    "module has"
                )
        if saved and isinstance(module, nn.Module):
            self.writes.append(partial(module.load_state_dict, saved, strict=False))


def _require_same_function(
    placed: Placed, contents: CheckpointReader, details: Mapping[str, Any], allowed: Collection[str]
) -> None:
    sides = (f"the state's {placed.name}", "the saved one")
    check_same_function(placed.config(), contents.config, sides=sides, allow_different=allowed)
    for path, config in placed.inner_configs().items():
        saved_config = details.get("configs", {}).get(path)
        inner_sides = (f"the state's {placed.name}.{path}", "the saved one")
        check_same_function(config, saved_config, sides=inner_sides, allow_different=allowed)

    # A LoRA's scale is in neither its tensors nor the model's config.
    differences = []
    for adapter, settings in placed.adapter_settings().items():
        saved_settings = details.get("adapters", {}).get(adapter, {})
        for key in sorted(settings.keys() & saved_settings.keys()):
            if settings[key] != saved_settings[key] and key not in allowed:
                differences.append(Difference(key, settings[key], saved_settings[key]))
    if differences:
        raise refusal(differences, sides)
