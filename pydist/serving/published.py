"""A published version as engines are given it, by a follower or at their start."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from pydist.checkpoint.formats.adapters import adapter_in
from pydist.checkpoint.formats.versions import Manifest
from pydist.checkpoint.readers.published import PublishedReader
from pydist.checkpoint.readers.reading import model_in
from pydist.checkpoint.storage.history import DamagedVersionError, VersionHistory
from pydist.core.errors import PydistError
from pydist.core.layouts.kinds.pytorch import TorchLayout
from pydist.core.layouts.kinds.unsharded import Headers, read_as
from pydist.core.models.adapter import AdapterSpec
from pydist.core.models.block_fp8 import scheme_in
from pydist.core.models.spec import ModelSpec, listed_model
from pydist.weights.base_sums import WeightSums, sums_in


class PublishedModel(NamedTuple):
    """What a published version holds, apart from its values."""

    model: ModelSpec
    stored_names: dict[str, str]
    """The name in the store of each of the model's logical tensors."""
    headers: Headers
    """By the names in the store."""
    adapter: AdapterSpec | None
    """What the tensors are the factors of, if the version is an adapter."""
    base_sums: Sequence[WeightSums] = ()

    @classmethod
    def of(cls, history: VersionHistory, manifest: Manifest) -> Self:
        """Read the description of a version from its anchor."""
        published = PublishedReader.of(history, manifest)
        headers = dict(sorted((published.headers or {}).items()))
        adapter = adapter_in(published.anchor_files)
        if adapter is not None:
            names = {name: name for name in headers}
            return cls(
                listed_model(headers), names, headers, adapter, sums_in(published.anchor_files)
            )

        whole = TorchLayout(model=model_in(published, history.store.name))
        scheme = scheme_in(published.config or {})
        reading = read_as(whole, headers, None, prefer_live=False, scheme=scheme)
        model = reading.model
        stored_names = dict(reading.names)

        # A tensor that the config does not call for, such as a value head, is offered with the
        # rest, so that the engine's proof decides whether it may go without it.
        strays = sorted(headers.keys() - stored_names.values() - model.tied.keys())
        if strays:
            tensors = {name: (shape, model.dtype_of(name)) for name, shape in model.shapes.items()}
            tensors |= {name: headers[name] for name in strays}
            listed = listed_model(tensors, model.tied)
            model = listed.model_copy(update={"config_json": model.config_json})
            stored_names |= {name: name for name in strays}
        return cls(model, stored_names, headers, None)


class ReadFault(NamedTuple):
    """Why a version could not be read, in a form that ranks can share."""

    text: str
    damaged_number: int | None
    """The number of the version whose file is damaged. None if the store was only out of reach."""

    @classmethod
    def of(cls, error: PydistError) -> Self:
        return cls(str(error), error.number if isinstance(error, DamagedVersionError) else None)


def first_fault(faults: list[ReadFault]) -> ReadFault | None:
    """Of the ranks' faults, the earliest damage, before which all must go back."""
    damage = [(fault.damaged_number, fault) for fault in faults if fault.damaged_number is not None]
    return min(damage)[1] if damage else next(iter(faults), None)
