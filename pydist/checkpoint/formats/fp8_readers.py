"""Which weights of a folder may be block FP8, if transformers and vLLM are to read it rightly."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase

from pydist.core.errors import PydistError, some
from pydist.core.models.block_fp8 import BlockFp8
from pydist.core.models.families.roles import FUSED_MODULES
from pydist.core.models.spec import ModelSpec

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_TOWER = re.compile(r"(^|[._])(audio|visual|vision|encoder)[._]")
"""vLLM builds most parts that see or hear with plain layers, whatever the config says."""
_MISREAD = {
    *("beam", "blip-2", "falcon_h1", "glm_ocr", "gpt2", "hrm_text", "lfm3_vl", "mistral3"),
    *("granitemoe", "granitemoehybrid", "granitemoeshared", "whisper"),
    *("glm4v", "llava_onevision", "paddleocr_vl"),
}
"""The model types for which `make sweep` shows that one of the readers fails or errs."""


def _joined_as(name: str) -> str:
    """Equal for the weights that a reader holds as one, and so quantises all or not at all."""
    if ".experts." in name:
        return name.partition(".experts.")[0] + ".experts"
    parent, _, leaf = name.removesuffix(".weight").rpartition(".")
    return next((f"{parent}.{each[0]}" for each in FUSED_MODULES if leaf in each), name)


def like_other_layers(
    extras: Collection[str], chosen: Collection[str], scheme: BlockFp8
) -> list[str]:
    """Of tensors that the config does not call for, such as a prediction layer's."""
    kinds = {_NUMBER.sub("*", name) for name in chosen}
    return [
        name
        for name in extras
        if _NUMBER.sub("*", name) in kinds
        if scheme.only is None or any(fnmatchcase(name, each) for each in scheme.only)
        if not any(fnmatchcase(name, each) for each in scheme.skip)
    ]


def require_readers(model_type: object) -> None:
    if str(model_type) in _MISREAD:
        raise PydistError(
            f"transformers or vLLM misreads a {model_type} in block FP8; serve the plain model "
            "with --quantization fp8"
        )


def readable(model: ModelSpec, chosen: Collection[str], scheme: BlockFp8) -> tuple[list[str], str]:
    """Those of `chosen` that may be quantised, and what to say of the others."""
    shapes, sets = model.shapes, {_joined_as(name): name for name in chosen}
    for name in sorted(shapes.keys() - chosen):
        if len(shapes[name]) == 2 and name.endswith(".weight") and _joined_as(name) in sets:
            raise PydistError(
                f"engines join {name} with {sets[_joined_as(name)]}; quantise both or neither"
            )
    rows, columns = scheme.block
    unfit = {
        _joined_as(name)
        for name in chosen
        if len(shape := shapes.get(name, ())) != 2 or shape[0] % rows or shape[1] % columns
    }
    unfit.update(_joined_as(name) for name in chosen if _TOWER.search(name))
    left = [name for name in chosen if _joined_as(name) in unfit]
    why = (
        f"transformers and vLLM read only matrices of whole {rows} x {columns} blocks rightly, and "
        "only in a language model's decoder"
    )
    if len(left) == len(chosen):
        raise PydistError(f"no weight can be quantised, such as {some(left, 2)}: {why}")
    kept = [name for name in chosen if _joined_as(name) not in unfit]
    return kept, f"{some(left)} will not be quantised: {why}" if left else ""
