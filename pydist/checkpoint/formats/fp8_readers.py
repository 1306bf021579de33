"""Which weights of a folder may be block FP8, if transformers and vLLM are to read it rightly."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from pydist.core.errors import PydistError, abbreviate
from pydist.core.models.block_fp8 import BlockFp8
from pydist.core.models.families.roles import FUSED_MODULES
from pydist.core.models.spec import ModelSpec

_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_TOWER = re.compile(r"(^|[._])(audio|visual|vision|encoder)[._]")
"""Names in a vision or audio tower. vLLM leaves most of those plain, whatever the config says."""
_MISREAD = {
    "beam",
    "blip-2",
    "falcon_h1",
    "glm4v",
    "glm_ocr",
    "gpt2",
    "granitemoe",
    "granitemoehybrid",
    "granitemoeshared",
    "hrm_text",
    "lfm3_vl",
    "llava_onevision",
    "mistral3",
    "paddleocr_vl",
    "whisper",
}
"""The model types for which `make sweep` shows that one of the readers fails or errs."""


def _fused_name(name: str) -> str:
    """A name shared by the weights that an engine fuses, and so quantises all or not at all."""
    if ".experts." in name:
        return name.partition(".experts.")[0] + ".experts"
    parent, _, leaf = name.removesuffix(".weight").rpartition(".")
    for members in FUSED_MODULES:
        if leaf in members:
            return f"{parent}.{members[0]}"
    return name


def like_other_layers(
    extras: Collection[str], chosen: Collection[str], scheme: BlockFp8
) -> list[str]:
    """The `extras` to quantise, because the same weight of another layer is `chosen`.

    Extras are tensors that the config does not call for, such as a prediction layer's.
    """
    chosen_kinds = {_LAYER_NUMBER.sub("*", name) for name in chosen}
    names = []
    for name in extras:
        is_included = scheme.only is None or _matches_any(name, scheme.only)
        is_skipped = _matches_any(name, scheme.skip)
        if _LAYER_NUMBER.sub("*", name) in chosen_kinds and is_included and not is_skipped:
            names.append(name)
    return names


def _matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def require_readers(model_type: object) -> None:
    """Refuse to quantise a type of model that transformers or vLLM would then misread."""
    if str(model_type) in _MISREAD:
        raise PydistError(
            f"transformers or vLLM misreads a {model_type} in block FP8; serve the plain model "
            "with --quantization fp8"
        )


def safely_quantizable(
    model: ModelSpec, chosen: Collection[str], scheme: BlockFp8
) -> tuple[list[str], str]:
    """The `chosen` weights that may be quantised, and a warning about the others, if any."""
    _require_whole_fusions(model, chosen)
    rows, columns = scheme.block
    unfit = set()
    for name in chosen:
        shape = model.shapes.get(name, ())
        is_whole_blocks = len(shape) == 2 and shape[0] % rows == 0 and shape[1] % columns == 0
        if not is_whole_blocks or _TOWER.search(name):
            unfit.add(_fused_name(name))

    quantizable = [name for name in chosen if _fused_name(name) not in unfit]
    left_plain = [name for name in chosen if _fused_name(name) in unfit]
    reason = (
        f"transformers and vLLM read only matrices of whole {rows} x {columns} blocks rightly, and "
        "only in a language model's decoder"
    )
    if not quantizable:
        raise PydistError(
            f"no weight can be quantised, such as {abbreviate(left_plain, 2)}: {reason}"
        )
    warning = f"{abbreviate(left_plain)} will not be quantised: {reason}" if left_plain else ""
    return quantizable, warning


def _require_whole_fusions(model: ModelSpec, chosen: Collection[str]) -> None:
    """Refuse to quantise only some of the weights that an engine fuses."""
    chosen_by_fused_name = {_fused_name(name): name for name in chosen}
    for name in sorted(model.shapes.keys() - chosen):
        is_matrix = len(model.shapes[name]) == 2 and name.endswith(".weight")
        partner = chosen_by_fused_name.get(_fused_name(name))
        if is_matrix and partner is not None:
            raise PydistError(f"engines join {name} with {partner}; quantise both or neither")
