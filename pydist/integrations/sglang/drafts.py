"""The drafts of an SGLang worker that decodes speculatively."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.model_loader.loader import DefaultModelLoader
from torch import Tensor

from pydist.core.models.prediction import prediction_numbers
from pydist.integrations.sglang.compat import SGLANG
from pydist.integrations.sglang.receiver import SglangReceiver
from pydist.serving.worker.coverage import LoaderTrace
from pydist.serving.worker.draft_receiver import DraftFacts, DraftReceiver
from pydist.serving.worker.draft_sharing import shared_places
from pydist.serving.worker.draft_sleeping import note_sleep

_PREDICTION_WORDS = ("nextn", "mtp")
"""One of these is in the name of each class that runs prediction layers."""


class SglangDraftReceiver(DraftReceiver, SglangReceiver):
    """The `Receiver` of one of an SGLang worker's drafts.

    Args:
        runner: The draft's `ModelRunner`.
        target_runner: The target's.
        drafter: The object that runs the draft. With a draft vocabulary that is smaller than the
            target's, its `hot_token_id` has the target's number for each of the draft's tokens.
    """

    def __init__(self, runner: Any, target_runner: Any, drafter: Any) -> None:
        self._target = target_runner.model
        self._drafter = drafter
        path = runner.model_config.model_path
        class_name = type(runner.model).__name__.lower()
        facts = DraftFacts(
            path=path,
            is_in_targets_checkpoint=path == target_runner.model_config.model_path,
            is_prediction=any(word in class_name for word in _PREDICTION_WORDS),
            prediction_numbers=prediction_numbers(target_runner.model_config.hf_config.to_dict()),
            has_dummy_weights=runner.load_config.load_format == "dummy",
            shared=shared_places(runner.model, target_runner.model),
        )
        super().__init__(facts, runner)

    def _checkpoint_tensors(self) -> Iterable[tuple[str, Tensor]]:
        loader = DefaultModelLoader(LoadConfig(download_dir=self._runner.load_config.download_dir))
        read = SGLANG.read(loader, "_get_all_weights")
        tensors: Iterable[tuple[str, Tensor]] = read(self._model_config, self._module)
        return tensors

    def _learn_checkpoint(self, trace: LoaderTrace) -> None:
        if self._rebuilding:
            self._rebuilding.learn(trace.loads())

    def _load_and_derive(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        self._load_unshared(super()._load_and_derive, tensors)

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        # EAGLE-3's loader adds its map of tokens to a range that is in host memory.
        maps = {name: tensor.cpu() for name, tensor in tensors.items() if name.endswith("d2t")}
        super().load({**tensors, **maps})

    def _finish(self, written: Sequence[str]) -> None:
        with self._unshared():
            super()._finish(written)

    @torch.inference_mode()
    def follow_target(self) -> None:
        tokens = getattr(self._drafter, "hot_token_id", None)
        if tokens is None:
            return
        own_tokens = getattr(self._module, "hot_token_id", None)
        if own_tokens is not None:
            # The draft has a head of its own, and the drafter a copy of its map of tokens.
            tokens.copy_(own_tokens)
        else:
            # With --speculative-token-map, the draft's head is some rows of the target's.
            _, head = self._target.get_embed_and_head()
            self._module.lm_head.weight.copy_(head[tokens])


def _draft_runners(updater: Any) -> list[Any]:
    """The `ModelRunner` of each draft. `updater` is the scheduler's object for weight updates."""
    if updater.draft_worker is None:
        return []
    return [runner for _, runner in updater.draft_worker.weight_update_runners()]


def drafts_of(updater: Any) -> list[SglangDraftReceiver]:
    """The receivers of a worker's drafts. It may have one for each step that it drafts."""
    target_runner = updater.tp_worker.model_runner
    drafter = getattr(updater.draft_worker, "draft_worker", None)
    return [
        SglangDraftReceiver(runner, target_runner, drafter) for runner in _draft_runners(updater)
    ]


def before_sleep(updater: Any) -> None:
    """Call this before a worker gives up any memory."""
    for runner in _draft_runners(updater):
        note_sleep(runner.model, updater.tp_worker.model_runner.model)
