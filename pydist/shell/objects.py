"""Objects as byte tensors, for `share` to send. There are two forms.

A *pickle* holds any object. Unpickling runs code, so it is for trusted peers only.

The *plain* form runs no code when it is read, whoever has sent it. It is a safetensors file, in
which values are packed as those of a training state are. pydist's layouts, models and settings have
a JSON form: they are listed as *records* beside the packed value, which refers to them by number.
"""

import io
import json
import pickle
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from pydist.copy.memory import as_array
from pydist.core.errors import PydistError, RankError
from pydist.core.job.setting import DistSetting
from pydist.core.layouts.kinds.pytorch import TorchLayout
from pydist.core.layouts.layout import Layout
from pydist.core.models.spec import ModelSpec
from pydist.shell.keys import KEY_VARIABLE
from pydist.shell.packing import Packer, unpack

_LENGTH_BYTES = 8


class _HostPickler(pickle.Pickler):
    """Pickles each tensor as a compact copy on the CPU.

    Otherwise a GPU tensor would come back on the sender's GPU, and a view with all its storage.
    """

    def reducer_override(self, obj: object) -> Any:
        if not isinstance(obj, Tensor) or obj.is_meta:
            return NotImplemented
        is_ordinary = type(obj) in (Tensor, torch.nn.Parameter) and obj.layout == torch.strided
        needs_copy = not obj.is_cpu or (is_ordinary and obj.untyped_storage().nbytes() > obj.nbytes)
        if not needs_copy:
            return NotImplemented
        copy = obj.detach().to("cpu", copy=True).requires_grad_(obj.requires_grad)
        if isinstance(obj, torch.nn.Parameter):
            copy = torch.nn.Parameter(copy, obj.requires_grad)
        return copy.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def object_to_tensor(obj: object) -> Tensor:
    """An object as a uint8 CPU tensor: its pickle's length, then the pickle.

    Args:
        obj: Anything that pickles. Tensors in it move to the CPU.

    Example:
        >>> pydist.object_to_tensor("text").dtype
        torch.uint8
    """
    stream = io.BytesIO()
    stream.seek(_LENGTH_BYTES)
    _HostPickler(stream, pickle.HIGHEST_PROTOCOL).dump(obj)
    data = stream.getbuffer()
    data[:_LENGTH_BYTES] = (len(data) - _LENGTH_BYTES).to_bytes(_LENGTH_BYTES, "little")
    return torch.frombuffer(data, dtype=torch.uint8)


def tensor_to_object(tensor: Tensor) -> Any:
    """The inverse of `object_to_tensor`. Unpickling runs code, so this trusts the tensor's maker.

    Args:
        tensor: Flat uint8. Trailing padding is ignored.

    Raises:
        PydistError: It is truncated, or holds no pickle.

    Example:
        >>> pydist.tensor_to_object(pydist.object_to_tensor([1, "a"]))
        [1, 'a']
    """
    if tensor.dtype != torch.uint8 or tensor.ndim != 1:
        raise PydistError(f"expected a flat uint8 tensor, not {tensor.dtype}{list(tensor.shape)}")
    tensor = tensor.cpu().contiguous()
    size = _LENGTH_BYTES + int.from_bytes(as_array(tensor)[:_LENGTH_BYTES].data, "little")
    if size > len(tensor):
        raise PydistError(f"the tensor is truncated: it has {len(tensor)} of {size} bytes")
    try:
        return pickle.loads(as_array(tensor)[_LENGTH_BYTES:size].data)
    except (pickle.UnpicklingError, EOFError) as error:
        raise PydistError(f"the tensor holds no pickle: {error}") from error


def _record_of(value: Layout | ModelSpec | DistSetting) -> tuple[str, str]:
    """The kind of one of pydist's own values, and its JSON. A model travels in a layout."""
    if isinstance(value, Layout):
        return "layout", value.to_json()
    if isinstance(value, ModelSpec):
        return "model", TorchLayout(model=value).to_json()
    return "setting", value.model_dump_json()


def _value_of(kind: str, text: str) -> object:
    """The inverse of `_record_of`."""
    if kind == "layout":
        return Layout.from_json(text)
    if kind == "model":
        return Layout.from_json(text).model
    return DistSetting.model_validate_json(text)


class _RecordPacker(Packer):
    """A `Packer` that also takes pydist's own values, and sets them aside as records."""

    def __init__(self) -> None:
        super().__init__()
        self.records: dict[str, tuple[str, str]] = {}

    def pack(self, value: Any, path: str, depth: int = 0) -> Any:
        if not isinstance(value, Layout | ModelSpec | DistSetting):
            return super().pack(value, path, depth)
        number = str(len(self.records))
        self.records[number] = _record_of(value)
        return ["sharded", number]  # The form in which `unpack` looks a value up in a table.


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def plain_to_tensor(obj: object) -> Tensor:
    """An object in the plain form. Raises PydistError for one that only a pickle could hold."""
    packer = _RecordPacker()
    advice = (
        "a connection with no key shares only plain data, tensors, layouts and models, since "
        f"anyone may have joined it. Give connect an api_key, or set {KEY_VARIABLE}, on every rank"
    )
    try:
        packed = packer.pack(obj, "obj")
    except PydistError as error:
        fault, _, _ = str(error).partition(";")  # The packer's own advice is about saving.
        raise PydistError(f"{fault}; {advice}") from None
    if packer.sharded:
        raise PydistError(f"{next(iter(packer.sharded))} is a DTensor; {advice}")
    text = json.dumps([packed, packer.records])
    contents = packer.blobs | {"json": _as_tensor(text.encode())}
    return _as_tensor(safetensors.torch.save(contents))


def tensor_to_plain(tensor: Tensor, sender: int) -> Any:
    """The inverse of `plain_to_tensor`. Bad bytes raise a RankError that blames rank `sender`."""
    try:
        blobs = safetensors.torch.load(as_array(tensor).tobytes())
        packed, records = json.loads(as_array(blobs["json"]).tobytes())
        values: dict[str, Any] = {number: _value_of(*record) for number, record in records.items()}
        return unpack(packed, blobs, values)
    except Exception as error:  # The bytes may be anything.
        raise RankError(f"rank {sender} sent a bad object: {error}", ranks=[sender]) from error
