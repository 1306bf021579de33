"""What `pydist convert` copies beside the weights, and the folders whose readers it would break."""

from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase

from pydist._warnings import warn
from pydist.checkpoint.formats.file_names import ADAPTER_CONFIG, CONFIG, INDEX, QUANTISERS_FILES
from pydist.checkpoint.formats.training_state import PREFIX
from pydist.checkpoint.readers.base import CheckpointReader
from pydist.checkpoint.readers.dispatch import OpenedCheckpoint
from pydist.checkpoint.storage.paths import StoredPath
from pydist.core.errors import PydistError, abbreviate

OTHER_COPIES = (
    "pytorch_model*",
    "tf_model*",
    "flax_model*",
    "rust_model*",
    "consolidated*",
    "*.gguf",
    "original/*",
    "onnx/*",
    "openvino/*",
    "coreml/*",
    "metal/*",
    "checkpoint-*/*",
    "training-state-*/*",
)
"""The same weights in other formats, or of other steps. Some readers would prefer them."""

_STALE_SHARDS = ("model.safetensors", "model-[0-9]*-of-[0-9]*.safetensors")
_BESIDE_A_LONE_FILE = ("*.safetensors", "*.bin", "*.pt", "*/*", ADAPTER_CONFIG)

_OTHER_READERS = {
    "diffusion_pytorch_model": "diffusers",
    "consolidated": "Mistral's own loader",
    "open_clip": "OpenCLIP",
}
"""Libraries that find their weights only under a name of their own, by how that name begins."""
_PEFT_MODULES = {"lora_A", "lora_B", "lora_embedding_A", "base_layer", "modules_to_save"}


def refuse_other_readers(opened: OpenedCheckpoint, name: object, *, changes_dtype: bool) -> None:
    """Refuse a source that would no longer open as it did, once it is a transformers folder."""
    _refuse_peft_adapter(opened.reader, name)
    if opened.folder is None:
        return
    if not opened.is_lone:
        _refuse_other_library(opened.reader, name)
    if changes_dtype:
        _refuse_other_quantiser(opened.reader, opened.folder, name)


def _refuse_peft_adapter(reader: CheckpointReader, name: object) -> None:
    module_names: set[str] = set()
    for tensor_name in reader.headers or ():
        module_names.update(tensor_name.split("."))
    has_pefts_names = bool(reader.config and module_names & _PEFT_MODULES)
    if has_pefts_names or any(file.name.startswith("adapter_model") for file in reader.files):
        raise PydistError(
            f"{name} holds a peft adapter, which neither peft nor transformers could open once it "
            "is converted; copy the folder as it is, or load it with peft and convert what "
            "merge_and_unload() saves"
        )


def _refuse_other_library(reader: CheckpointReader, name: object) -> None:
    names = [file.name for file in reader.files]
    library = "timm" if "pretrained_cfg" in (reader.config or {}) else None
    for prefix, owner in _OTHER_READERS.items():
        if any(file.startswith(prefix) and file.endswith(".safetensors") for file in names):
            library = owner
    if library:
        raise PydistError(
            f"{name} is a folder for {library}, which would not find the files that pydist writes; "
            f"for the bare tensors, give the path of {min(names)} or of its index"
        )


def _refuse_other_quantiser(reader: CheckpointReader, folder: StoredPath, name: object) -> None:
    quantisers = [file for file in QUANTISERS_FILES if (folder / file).exists()]
    is_block_fp8 = "quantization_config" in (reader.config or {})
    if quantisers and not is_block_fp8:
        raise PydistError(
            f"{name} is quantised as its {quantisers[0]} says, and a cast would round the scales "
            "and leave the codes; convert it without --dtype and --fp8, or convert the plain model"
        )


def _files_in(folder: StoredPath, barred: Collection[str]) -> Iterator[StoredPath]:
    """All files under a folder, but for hidden ones and those under the resolved paths `barred`."""
    # A link may lead back up the tree.
    barred = {*barred, folder.resolved()}
    ancestor = folder
    while ancestor != ancestor.parent:
        ancestor = ancestor.parent
        barred.add(ancestor.resolved())

    for name in folder.names():
        path = folder / name
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolved() not in barred:
            yield from _files_in(path, barred)


def carried_files(opened: OpenedCheckpoint, target: StoredPath) -> dict[str, StoredPath]:
    """Every file but the weights and their config, by its path in the folder."""
    folder = opened.folder
    assert folder is not None
    rewritten = {*opened.reader.files, opened.path, folder / CONFIG, folder / INDEX}
    unwanted = [*OTHER_COPIES, *_STALE_SHARDS]
    if opened.is_lone:
        unwanted += _BESIDE_A_LONE_FILE

    carried = {}
    left_behind = []
    for file in _files_in(folder, [target.resolved()]):
        name = file.relative_to(folder)
        is_index = "/" not in name and name.endswith(".safetensors.index.json")
        # A training state is no part of the model that was asked for.
        is_state = name.startswith(PREFIX) and "/" in name
        if file in rewritten or is_index or is_state:
            continue
        if any(fnmatchcase(name, pattern) for pattern in unwanted):
            left_behind.append(name)
        else:
            carried[name] = file
    if left_behind:
        warn(
            f"{abbreviate(left_behind)} will not be carried over, as other weights than those "
            "converted"
        )
    return carried
