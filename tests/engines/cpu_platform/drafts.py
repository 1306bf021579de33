"""Speculative decoding on a CPU.

vLLM 0.24 drafts one greedy token for real, with the three kernels here. The CPU runner of 0.35 has
no draft at all. It gets one from the function by which a GPU's runner builds it, and never runs it.
"""

import torch

from tests.engines import draft_probe


def _per_request(running_totals):
    return torch.diff(running_totals, prepend=running_totals.new_zeros(1))


def positions_to_sample(drafted_totals, valid_counts, query_starts, positions, rejected, requests):
    drafted = _per_request(drafted_totals[:requests])
    rejected[:requests] = (drafted + 1 - valid_counts[:requests]) * (drafted > 0)
    positions[:requests] = query_starts[1 : requests + 1] - 1 - rejected[:requests]


def next_tokens(sampled, is_discarded, backups, tokens, valid_counts, vocab, _, requests):
    for request in range(requests):
        valid = [token for token in sampled[request].tolist() if 0 <= token < vocab]
        valid = [] if is_discarded[request] else valid
        tokens[request] = valid[-1] if valid else backups[request]
        valid_counts[request] = len(valid)


def accept_greedily(output, drafted_totals, drafts, best, bonuses, *_):
    counts = _per_request(drafted_totals).tolist()
    rows = zip(drafts.split(counts), best.split(counts), bonuses.flatten(), strict=True)
    for request, (drafted, wanted, bonus) in enumerate(rows):
        accepted = int((drafted == wanted).cumprod(0).sum())
        output[request, : accepted + 1] = torch.cat([wanted, bonus[None]])[: accepted + 1]


torch.ops._C.eagle_prepare_inputs_padded_kernel_impl = positions_to_sample
torch.ops._C.eagle_prepare_next_token_padded_kernel_impl = next_tokens
torch.ops._C.rejection_greedy_sample_kernel_impl = accept_greedily


def _build_as_on_a_gpu(worker):
    from vllm.config import set_current_vllm_config
    from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

    config = worker.vllm_config
    layers = config.compilation_config.static_forward_context
    target_layers = dict(layers)
    with set_current_vllm_config(config):
        draft = load_eagle_model(worker.get_model(), config)
    # A draft that never runs needs no KV cache.
    layers.clear()
    layers.update(target_layers)
    worker.model_runner.get_draft_model = lambda: draft
    return draft


def prepare(worker):
    """Call this once a worker has loaded its model. Returns its draft, if it has one."""
    runner = worker.model_runner
    if worker.vllm_config.speculative_config is None:
        return None
    if hasattr(runner, "get_draft_model"):
        draft = _build_as_on_a_gpu(worker)
    elif hasattr(runner, "drafter"):
        draft = runner.drafter.model
    else:  # An earlier pipeline stage.
        return None
    runner.warming_up_model = lambda: None  # It would sample at random, by more kernels.
    draft_probe.watch(draft, worker.rank)
    return draft
