"""Makes a trainer's checkpoint read as the plain model that a caller wants.

A trainer saves its live module. That may have a LoRA (merged.py), or other names than the model's
own (translating.py). A caller whose model is just such a module gets the tensors as they are.
"""

from contextlib import suppress
from dataclasses import replace

from pydist.checkpoint.formats.checkpoint import has_table, without_quantization
from pydist.checkpoint.readers.base import CheckpointReader
from pydist.checkpoint.readers.chunked_reader import ChunkedReader
from pydist.checkpoint.readers.huggingface import SafetensorsReader
from pydist.checkpoint.readers.lora import has_lora, has_only_lora, with_adapters_name
from pydist.checkpoint.readers.megatron import MegatronReader
from pydist.checkpoint.readers.merged import merged
from pydist.checkpoint.readers.safetensors_shards import as_chunked
from pydist.checkpoint.readers.translating import translation_for
from pydist.checkpoint.readers.trees import ChunkedTensors, StateTree
from pydist.core.errors import PydistError
from pydist.core.layouts.naming import recognise
from pydist.core.models.spec import ModelSpec


def lacks_base(reader: CheckpointReader) -> bool:
    """Whether a trainer has saved a LoRA without the weights that it changes."""
    return isinstance(reader, ChunkedReader) and has_only_lora(reader.tensors)


def on_base(reader: CheckpointReader, base: CheckpointReader) -> CheckpointReader:
    """The reader of a LoRA that `lacks_base`, merged into the weights of another checkpoint."""
    assert isinstance(reader, ChunkedReader)
    if not isinstance(base, SafetensorsReader) or not base.stored:
        raise _lacks_base_error(reader)
    base.hold(dict.fromkeys(base.stored))  # A base that has digests checks them.
    with_base = replace(
        reader, files=reader.files | base.files, stamps={**reader.stamps, **base.stamps}
    )
    return merged(with_base.having({**as_chunked(base.stored), **reader.tensors}))


def _lacks_base_error(reader: ChunkedReader) -> PydistError:
    return PydistError(
        f"{reader.path} has only a LoRA, without the weights that it changes. load_state resumes "
        "it into the peft model, and `pydist convert --model BASE` merges it into BASE's weights"
    )


def without_entries(tensors: ChunkedTensors, tree: StateTree, model: ModelSpec) -> ChunkedTensors:
    """Of the tensors at the top of a tree, those that are the model's and no entries of their own.

    Where the top has only tensors, it is a module's `state_dict()`, and all are the model's.
    """
    if len(tensors) == len(tree):
        return tensors
    undotted = [name for name in tensors if "." not in name]
    entries = set(undotted).difference(recognise(model, undotted).values())
    return {name: tensor for name, tensor in tensors.items() if name not in entries}


def adapted(reader: CheckpointReader, model: ModelSpec | None) -> CheckpointReader:
    """The reader whose tensors are a model's own. By default that is the saved config's model."""
    if not isinstance(reader, ChunkedReader) or isinstance(reader, MegatronReader):
        return reader
    if model is None and reader.config and has_table(reader.config):
        with suppress(PydistError):  # It is for the caller to say what is wrong with the config.
            model = ModelSpec.from_hf_config(without_quantization(reader.config))
    if model is None and not reader.config:
        return reader  # Nothing says what else the tensors should be.

    if model and reader.is_flattened and reader.tensors.keys() <= reader.tree(0).keys():
        reader = reader.having(without_entries(reader.tensors, reader.tree(0), model))
    if model and has_lora(model.shapes):
        if lacks_base(reader) and not has_lora(recognise(model, reader.tensors)):
            reader = reader.having(with_adapters_name(reader.tensors))
    elif has_lora(reader.tensors):
        if lacks_base(reader):
            raise _lacks_base_error(reader)
        reader = merged(reader)
    if model is None:
        return reader
    return reader.renamed(translation_for(model, reader.tensors)(reader.tensors))
