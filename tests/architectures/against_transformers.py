"""Loading, saving and syncing, against `from_pretrained` and `save_pretrained`.

python -m tests.architectures.against_transformers [CLASS ...]
"""

import json
import sys
import warnings

import torch
import transformers
from safetensors.torch import load_file

import pydist
from pydist.checkpoint.formats.batches import partly_held
from pydist.nn import materialize_buffers, materialize_meta
from tests.architectures import tiny
from tests.architectures.sweep import by_the_library, sweep
from tests.models import assert_same, spoiled


def stored(folder):
    return {n: t for path in folder.glob("*.safetensors") for n, t in load_file(path).items()}


def companions(folder):
    paths = (path for path in folder.glob("*.json") if "index" not in path.name)
    return {path.name: json.loads(path.read_text()) for path in paths}


def everything(module):
    return {**dict(module.named_buffers(remove_duplicate=False)), **module.state_dict()}


def on_meta(like):
    """A new model with the dtypes that `from_pretrained` chose."""
    with torch.device("meta"):
        module = type(like)._from_config(like.config)
    dtypes = {name: tensor.dtype for name, tensor in like.state_dict().items()}
    for name, tensor in module.state_dict(keep_vars=True).items():
        tensor.data = tensor.data.to(dtypes[name])
    return module


def check(name, folder):
    original = by_the_library(tiny.model, name)
    by_the_library(original.save_pretrained, folder / "theirs")
    loaded = by_the_library(type(original).from_pretrained, folder / "theirs")
    for key, buffer in loaded.named_buffers():
        if key.endswith("num_batches_tracked"):
            buffer.data = buffer.long()  # A class that keeps its norms in float32 casts this too.
    by_the_library(loaded.save_pretrained, folder / "theirs again")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="pydist|tests|__main__")
        for module, theirs in ((original, "theirs"), (loaded, "theirs again")):
            pydist.save_checkpoint(folder / "ours", pydist.layout_of(module), module)
            assert_same(stored(folder / "ours"), stored(folder / theirs))
            assert companions(folder / "ours") == companions(folder / theirs)

        module = materialize_meta(on_meta(loaded))
        spoiled(module.state_dict())
        layout = pydist.Layout.from_json(pydist.layout_of(module).to_json())
        pydist.load_checkpoint(folder / "theirs", layout, into=module)
        assert_same(everything(materialize_buffers(module)), everything(loaded))

        # A sync cannot fill what the module does not have, such as the padding of a stored tensor.
        if not loaded._keys_to_ignore_on_save and not partly_held(layout.model):
            model = pydist.read_model(folder / "theirs again")
            whole = pydist.TorchLayout(model=model)
            for src in (pydist.layout_of(loaded), pydist.layout_of(loaded, model=model)):
                synced = pydist.simulate(pydist.plan_reshard(src, whole), {0: loaded})[0]
                assert_same(synced, pydist.load_checkpoint(folder / "theirs again", whole))


def architectures():
    """One class for each type of model: its language model if it has one."""
    from transformers.models.auto import modeling_auto as auto

    kinds = ["", "FOR_MASKED_LM_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_CAUSAL_LM_"]
    classes = {}
    for kind in [*kinds, "FOR_IMAGE_TEXT_TO_TEXT_"]:
        classes |= getattr(auto, f"MODEL_{kind}MAPPING_NAMES")
    names = {name if isinstance(name, str) else name[0] for name in classes.values()}
    return sorted(names & set(dir(transformers)))


if __name__ == "__main__":
    sys.exit(sweep(check, architectures()))
