"""Objects as byte tensors, with no pickle. Reading one runs no code, whoever has sent it.

They are packed as a training state's values are. pydist's layouts, models and settings, which
have a JSON form, are listed beside the packed value, which refers to them by their numbers.
"""

import json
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
from pydist.shell.keys import VARIABLE
from pydist.shell.packing import Packer, unpack


def _record_of(value: Layout | ModelSpec | DistSetting) -> tuple[str, str]:
    if isinstance(value, Layout):
        return "layout", value.to_json()
    if isinstance(value, ModelSpec):
        return "model", TorchLayout(model=value).to_json()
    return "setting", value.model_dump_json()


def _value_of(kind: str, text: str) -> object:
    if kind == "layout":
        return Layout.from_json(text)
    if kind == "model":
        return Layout.from_json(text).model
    return DistSetting.model_validate_json(text)


class _RecordPacker(Packer):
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
    """Refuses an object that only a pickle could hold."""
    packer = _RecordPacker()
    advice = (
        "a connection with no key shares only plain data, tensors, layouts and models, since "
        f"anyone may have joined it. Give connect an api_key, or set {VARIABLE}, on every rank"
    )
    try:
        packed = packer.pack(obj, "obj")
    except PydistError as error:
        fault = str(error).partition(";")[0]
        raise PydistError(f"{fault}; {advice}") from None
    if packer.sharded:
        raise PydistError(f"{next(iter(packer.sharded))} is a DTensor; {advice}")
    text = json.dumps([packed, packer.records])
    contents = packer.blobs | {"json": _as_tensor(text.encode())}
    return _as_tensor(safetensors.torch.save(contents))


def tensor_to_plain(tensor: Tensor, sender: int) -> Any:
    """The inverse of `plain_to_tensor`."""
    try:
        blobs = safetensors.torch.load(as_array(tensor).tobytes())
        packed, records = json.loads(as_array(blobs["json"]).tobytes())
        values: dict[str, Any] = {number: _value_of(*record) for number, record in records.items()}
        return unpack(packed, blobs, values)
    except Exception as error:  # The bytes may be anything.
        raise RankError(f"rank {sender} sent a bad object: {error}", ranks=[sender]) from error
