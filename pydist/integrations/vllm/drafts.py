"""The draft of a vLLM worker that decodes speculatively."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from vllm.config import LoadConfig, VllmConfig
from vllm.model_executor.model_loader import DefaultModelLoader

from pydist.core.models.prediction import prediction_numbers
from pydist.integrations.vllm import compat
from pydist.integrations.vllm.compat import VLLM
from pydist.integrations.vllm.receiver import VllmReceiver
from pydist.serving.dummy_starts import DUMMY_FORMATS
from pydist.serving.worker.draft_receiver import DraftFacts, DraftReceiver
from pydist.serving.worker.draft_sharing import LayerPlace, shared_places
from pydist.serving.worker.draft_sleeping import note_sleep


class VllmDraftReceiver(DraftReceiver, VllmReceiver):
    """The `Receiver` of a vLLM worker's draft."""

    def _checkpoint_tensors(self) -> Iterable[tuple[str, Tensor]]:
        load_config = LoadConfig(
            download_dir=self._config.load_config.download_dir, use_tqdm_on_load=False
        )
        loader = DefaultModelLoader(load_config)
        tensors: Iterable[tuple[str, Tensor]] = loader.get_all_weights(
            self._model_config, self._module
        )
        return tensors

    def _load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        try:
            super()._load(tensors)
        except ValueError as error:
            # An older loader ends by demanding a tensor of every layer, which a batch may lack.
            if compat.LAYER_NOT_LOADED not in str(error):
                raise

    def _finish(self, written: Sequence[str]) -> None:
        # vLLM wants all that its first load filled, which includes the layers that are now shared.
        first_loaded = vars(self._module).get(compat.REQUIRED_PARAMETERS) or ()
        super()._finish([*written, *first_loaded])


def _draft_of(vllm_worker: Any) -> nn.Module | None:
    """A worker's draft. Only the last pipeline stage has one, and n-grams need none."""
    runner = vllm_worker.model_runner
    if hasattr(runner, "get_draft_model"):
        module = runner.get_draft_model()
    else:
        # Each of an older version's two runners has its own word for what holds the draft.
        holder = getattr(runner, "drafter", None) or getattr(runner, "speculator", None)
        module = getattr(holder, "model", None)
    return module if isinstance(module, nn.Module) and hasattr(module, "load_weights") else None


def _shared_places(draft: nn.Module, target: nn.Module, speculative: Any) -> list[LayerPlace]:
    """The layers that follow the target. vLLM itself refreshes a head that it has quantised."""
    if getattr(speculative, "draft_lm_head_quantization", None) is None:
        return shared_places(draft, target)
    VLLM.get(compat.SHARE_SOURCE_HEADS)(draft)
    try:
        return shared_places(draft, target)
    finally:
        VLLM.get(compat.RESTORE_QUANTIZED_HEADS)(draft, refresh=False)


def _embedding_copy(draft: nn.Module, shared: Sequence[LayerPlace]) -> LayerPlace | None:
    """The embedding of prediction layers, if they cannot share it since it is on another stage."""
    inner = draft._modules.get("model")
    if inner is None or getattr(draft, "has_own_embed_tokens", False):
        return None
    place = LayerPlace(inner, "embed_tokens")
    has_embedding = hasattr(inner._modules.get(place.name), "org_vocab_size")
    return place if has_embedding and place not in shared else None


def draft_receiver(
    draft: nn.Module, target: nn.Module, config: Any, device: Any
) -> VllmDraftReceiver:
    """The receiver of a draft that vLLM has built by a worker's `VllmConfig`."""
    speculative = config.speculative_config
    draft_config = copy.copy(config)
    draft_config.model_config = speculative.draft_model_config
    draft_config.quant_config = VllmConfig.get_quantization_config(
        speculative.draft_model_config, config.load_config
    )

    load_config = speculative.draft_load_config or config.load_config
    is_prediction = speculative.method == "mtp"
    shared = _shared_places(draft, target, speculative)
    facts = DraftFacts(
        path=draft_config.model_config.model,
        is_in_targets_checkpoint=draft_config.model_config.model == config.model_config.model,
        is_prediction=is_prediction,
        prediction_numbers=prediction_numbers(config.model_config.hf_config.to_dict()),
        has_dummy_weights=load_config.load_format in DUMMY_FORMATS,
        shared=shared,
        embedding_copy=_embedding_copy(draft, shared) if is_prediction else None,
    )
    return VllmDraftReceiver(facts, draft, draft_config, device)


def drafts_of(vllm_worker: Any) -> list[VllmDraftReceiver]:
    """The receivers of a worker's drafts, of which it has one or none."""
    draft = _draft_of(vllm_worker)
    if draft is None:
        return []
    target = vllm_worker.weight_transfer_engine.model
    return [draft_receiver(draft, target, vllm_worker.vllm_config, vllm_worker.device)]


def before_sleep(vllm_worker: Any) -> None:
    """The core has every worker run this before it sleeps, by `collective_rpc`."""
    draft = _draft_of(vllm_worker)
    if draft is not None:
        note_sleep(draft, vllm_worker.weight_transfer_engine.model)
