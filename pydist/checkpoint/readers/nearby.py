"""Helps with a path that is a level above or below the checkpoint that is meant.

Where the library that wrote a folder would itself go on into a subfolder, pydist does so too.
Anywhere else it would be a guess which step or which model is meant, so the error names them.
"""

import re
from collections.abc import Collection

from pydist.checkpoint.formats.file_names import CONFIG, pickled_models
from pydist.checkpoint.readers.huggingface import path_inside
from pydist.checkpoint.storage.paths import StoredPath
from pydist.core.errors import PydistError, abbreviate

_ITERATION_FILE = "latest_checkpointed_iteration.txt"
"""Megatron and verl write the number of their last whole step here."""
_TAG_FILE = "latest"
"""DeepSpeed writes the name of its last whole folder here."""
_MOST_POINTER_BYTES = 4096
_SIGN_OF_CHECKPOINT = re.compile(
    r"""
    model\.safetensors(\.index\.json)? | shard-\d+-model-.*\.safetensors | training_state\.json
    | manifests | (__0)?\.metadata | model_world_size_.*\.pt | .*_model_states\.pt
    | pytorch_model_fsdp.* | latest_checkpointed_iteration\.txt
    """,
    re.VERBOSE,
)
"""A name that only a checkpoint's own folder has."""
_PART_OF_RUN = re.compile(r"pytorch_model_fsdp_\d+|optimizer(_\d+)?|huggingface|training-state-\w+")
"""The name of a subfolder that has only a part of the checkpoint above it."""
_DEEPEST = 3
_MOST_FOLDERS = 64
"""How many folders are looked into for the sake of an error's advice."""


def _pointer_in(file: StoredPath) -> str:
    return file.read_bytes(_MOST_POINTER_BYTES).decode("utf-8-sig", "replace").strip()


def meant_subfolder(folder: StoredPath, *, wants_state: bool) -> StoredPath | None:
    """The subfolder that a trainer would resume from, if it were given this folder."""
    names = folder.names()
    if _ITERATION_FILE in names:
        pointer = folder / _ITERATION_FILE
        step = _pointer_in(pointer)
        candidates = [step]
        if re.fullmatch(r"[0-9]{1,18}", step):
            candidates = [f"iter_{int(step):07}", f"global_step_{int(step)}"]
    elif _TAG_FILE in names and (folder / _TAG_FILE).is_file():
        pointer = folder / _TAG_FILE
        candidates = [_pointer_in(pointer)]
    else:
        return _verls_subfolder(folder, names, wants_state)

    for name in candidates:
        if name in names:
            return path_inside(folder, name, pointer)
    raise PydistError(
        f"{pointer} names {candidates[0]!r:.80}, which is not there{_advice_below(folder, names)}"
    )


def _verls_subfolder(
    folder: StoredPath, names: Collection[str], wants_state: bool
) -> StoredPath | None:
    """The way to the model, in a step or in the folder of one of verl's Megatron workers."""
    if "actor" in names:
        # Where it has saved a critic too, either of the two may be meant.
        return None if "critic" in names else folder / "actor"
    if "ckpt_contents.json" in names and "model" in names:
        return folder / "model"
    has_export = "huggingface" in names and _is_checkpoint((folder / "huggingface").names())
    if "dist_ckpt" not in names:
        return folder / "huggingface" if has_export else None
    # Beside a LoRA in Megatron's files, the export may have only the base.
    return None if has_export and not wants_state else folder / "dist_ckpt"


def _is_checkpoint(names: Collection[str]) -> bool:
    return any(map(_SIGN_OF_CHECKPOINT.fullmatch, names))


def advice_for_part(folder: StoredPath) -> str:
    """The end of an error's message, if the folder is only a part of the checkpoint above it."""
    if _PART_OF_RUN.fullmatch(folder.name) and _is_checkpoint(folder.parent.names(hidden=True)):
        return f"; give {folder.parent}"
    return ""


def config_folder(folder: StoredPath) -> StoredPath | None:
    """Where a trainer has saved the config of the checkpoint in a folder, if anywhere."""
    above = folder.parent
    # verl and Megatron-Bridge give it a folder of its own.
    for candidate in (folder, folder / "huggingface", above / "huggingface"):
        if (candidate / CONFIG).is_file():
            return candidate
    if (above / CONFIG).is_file() and is_within_run(folder):
        return above
    return None


def is_within_run(folder: StoredPath) -> bool:
    """Whether the folder above is evidently of the same run, so that its small files count."""
    has_pointer = any((folder.parent / name).is_file() for name in (_TAG_FILE, _ITERATION_FILE))
    return has_pointer or bool(_PART_OF_RUN.fullmatch(folder.name))


def _by_number(name: str) -> list[str]:
    """A key by which "step-9" comes before "step-10"."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def _checkpoints_below(folder: StoredPath, names: Collection[str]) -> list[StoredPath]:
    """The checkpoints at the first depth that has any, the highest numbers first."""
    listed = {folder: names}
    for _ in range(_DEEPEST):
        children = [parent / name for parent in listed for name in listed[parent]]
        children = [child for child in children if not child.name.startswith(".")]
        children.sort(key=lambda child: _by_number(str(child)), reverse=True)
        listed = {}
        for child in children[:_MOST_FOLDERS]:
            try:
                listed[child] = child.names(hidden=True) if child.is_dir() else []
            except PydistError:
                continue  # It is somebody else's, as `lost+found` is.
        found = [child for child in listed if _is_checkpoint(listed[child])]
        if found:
            return found
    return []


def _advice_below(folder: StoredPath, names: Collection[str]) -> str:
    found = _checkpoints_below(folder, names)
    if not found:
        return ""
    if len(found) == 1:
        return f"; give {found[0]}"
    inner_names = [checkpoint.relative_to(folder) for checkpoint in found]
    return f"; give one of those within it, such as {found[0]}. It has {abbreviate(inner_names)}"


def refuse_near_miss(path: StoredPath, *, takes_config: bool) -> None:
    """Refuse a path that no reader has taken, if the checkpoint is evidently somewhere near.

    `takes_config` says that a config alone will do for the caller.
    """
    if not path.is_dir():
        is_own_file = path.name.endswith((".metadata", ".distcp", ".pt", ".bin", ".pkl", ".txt"))
        is_shard = path.name.startswith("shard-") and "-model-" in path.name
        if (is_own_file or is_shard) and _is_checkpoint(path.parent.names(hidden=True)):
            raise PydistError(f"{path} is one file of a checkpoint; give {path.parent}")
        return

    names = path.names(hidden=True)
    has_model = pickled_models(names) or any(name.endswith(".safetensors") for name in names)
    if has_model or (takes_config and CONFIG in names):
        return
    if any(name.endswith(".distcp") for name in names):
        raise PydistError(
            f"{path} has DCP's data files but no .metadata, which DCP writes last. So its save did "
            "not finish, or a copy of the folder has left out that hidden file"
        )
    advice = advice_for_part(path) or _advice_below(path, names)
    if advice:
        raise PydistError(f"{path} holds no weights itself{advice}")
