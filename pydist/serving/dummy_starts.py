"""Which drafts an engine that starts on dummy weights must load for real.

An engine decides from a draft's tensors, once, whether the draft has an embedding, a head and a
vocabulary of its own. After a start without them, no later load could undo that decision.
"""

from pathlib import Path

DUMMY_FORMATS = ("dummy", "pydist")
"""The values of --load-format with which vLLM builds its models on dummy weights."""
_WEIGHT_ENDINGS = (".safetensors", ".bin", ".pt")


def has_weights_apart(draft_path: str, target_path: str) -> bool:
    """Whether a draft has a checkpoint of its own, and more of it than a config."""
    if draft_path == target_path:
        return False
    folder = Path(draft_path)
    # Any other path is a name on the hub.
    return not folder.is_dir() or any(file.suffix in _WEIGHT_ENDINGS for file in folder.iterdir())
