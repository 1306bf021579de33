"""Slow, obvious versions of the kernels that a text decoder needs. Names follow vllm._cpu_ops."""

from types import SimpleNamespace

import torch
from torch.nn.functional import silu

__all__ = [
    "combine_sampled_and_draft_tokens_cpu",
    "compute_slot_mapping_cpu",
    "cpu_attention_with_kv_cache",
    "cpu_attn_get_scheduler_metadata",
    "cpu_attn_reshape_and_cache",
    "gather_block_table_cpu",
    "get_prompt_logprobs_token_ids_cpu",
    "gumbel_sample_cpu",
    "post_update_cpu",
    "prepare_pos_seq_lens_cpu",
    "prepare_prefill_inputs_cpu",
]


def _batch(requests, starts):
    """Each request's row in the state tables, and its interval among the batch's tokens."""
    bounds = starts.tolist()
    return zip(requests.tolist(), bounds, bounds[1:], strict=False)


def prepare_prefill_inputs_cpu(ids, following, requests, starts, tokens, prompt_len, done):
    for row, begin, end in _batch(requests, starts):
        first = int(done[row])
        last = first + end - begin
        if first < prompt_len[row]:
            ids[begin:end] = tokens[row, first:last]
            following[:, row] = tokens[row, last] if last < prompt_len[row] else 0


def prepare_pos_seq_lens_cpu(requests, starts, done, positions, lengths):
    lengths.zero_()
    for i, (row, begin, end) in enumerate(_batch(requests, starts)):
        positions[begin:end] = done[row] + torch.arange(end - begin)
        lengths[i] = done[row] + end - begin


def combine_sampled_and_draft_tokens_cpu(
    ids, requests, sampled, starts, lengths, prompt_len, drafts, logit_starts, logits, new
):
    assert logits == len(requests), "no speculative decoding"
    for i, (row, _, end) in enumerate(_batch(requests, starts)):
        if lengths[i] > prompt_len[row]:
            ids[end - 1] = sampled[row, 0]
    return starts[1 : logits + 1].long() - 1


def post_update_cpu(requests, done, last, counts, sampled, kept, rejected, starts, tokens, total):
    for i, row in enumerate(requests.tolist()):
        if row < 0:
            continue
        for token in sampled[i, : kept[i]].tolist():
            last[row] = tokens[row, total[row]] = token
            total[row] += 1
            if counts is not None:
                counts[row, token] += 1
        done[row] += (0 if starts is None else starts[i + 1] - starts[i]) - rejected[i]


def get_prompt_logprobs_token_ids_cpu(size, starts, requests, done, tokens):
    targets = torch.zeros(size, dtype=torch.int64)
    for row, begin, end in _batch(requests, starts):
        following = tokens[row, done[row] + 1 :][: end - begin]
        targets[begin : begin + len(following)] = following
    return targets


def gather_block_table_cpu(table, out, requests, blocks, padded):
    for i, row in enumerate(requests.tolist()):
        out[i, : blocks[row]] = table[row, : blocks[row]]


def compute_slot_mapping_cpu(table, slots, requests, starts, positions, size, enabled, pad):
    slots.fill_(pad)
    for row, begin, end in _batch(requests, starts) if enabled else ():
        at = positions[begin:end]
        slots[begin:end] = table[row, at // size] * size + at % size


def compute_slot_mapping(starts, positions, table, slots, size):
    """For the model runner of vLLM before 0.35."""
    compute_slot_mapping_cpu(table, slots, torch.arange(len(table)), starts, positions, size, 1, -1)


def gumbel_sample_cpu(logits, requests, temperature, seeds, positions, scale, drafting, fp64):
    scores = logits.to(torch.float64, copy=True)
    for i, row in enumerate(requests.tolist()):
        if temperature[row] > 0:
            rng = torch.Generator().manual_seed(hash((int(seeds[row]), int(positions[i]))))
            noise = torch.empty_like(scores[i]).exponential_(generator=rng).log()
            scores[i] = scores[i] / (temperature[row] if scale else 1) - noise
    return scores.argmax(-1)


def cpu_attn_get_scheduler_metadata(**_):
    return None


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, isa, **_):
    size, real = key_cache.shape[2], (slots >= 0).nonzero()[:, 0]  # (block, head, token, width)
    for cache, new in (key_cache, key), (value_cache, value):
        cache[slots[real] // size, :, slots[real] % size] = new[real]


def cpu_attention_with_kv_cache(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, causal,
    alibi_slopes, sliding_window, block_table, softcap, s_aux, **_,
):  # fmt: skip
    assert (causal, alibi_slopes, s_aux) == (True, None, None), "plain causal attention only"
    window = sliding_window[0] + 1 if isinstance(sliding_window, tuple) else sliding_window
    size, repeats = key_cache.shape[2], query.shape[1] // key_cache.shape[1]
    for i, begin, end in _batch(torch.arange(len(seq_lens)), query_start_loc):
        at = torch.arange(int(seq_lens[i]))
        key, value = (
            cache[block_table[i, at // size], :, at % size].float().repeat_interleave(repeats, 1)
            for cache in (key_cache, value_cache)
        )
        scores = torch.einsum("qhd,khd->hqk", query[begin:end].float(), key) * scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        back = at[len(at) - (end - begin) :, None] - at
        hidden = (back < 0) | (back >= (window if window > 0 else len(at)))
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        output[begin:end] = torch.einsum("hqk,khd->qhd", weights, value.nan_to_num())


def fused_experts(hidden_states, w1, w2, w1_bias, _, topk_weights, topk_ids, activation, *__):
    """As 0.29 calls them."""
    output, layer = torch.empty_like(hidden_states), SimpleNamespace(w1_bias=w1_bias)
    routing = topk_weights, topk_ids, SimpleNamespace(value=activation)
    experts(layer, output, hidden_states, w1, w2, *routing, expert_map=None)
    return output


def experts(self, output, hidden_states, w1, w2, topk_weights, topk_ids, activation, **options):
    assert (activation.value, self.w1_bias) == ("silu", None), "SiLU experts without bias only"
    here = options["expert_map"]
    chosen = topk_ids if here is None else here[topk_ids]
    total = torch.zeros_like(hidden_states)
    for expert in range(len(w1)):
        token, choice = (chosen == expert).nonzero(as_tuple=True)
        gate, up = (hidden_states[token] @ w1[expert].T).chunk(2, -1)
        part = (silu(gate) * up) @ w2[expert].T * topk_weights[token, choice, None]
        total.index_add_(0, token, part.to(total.dtype))
    output.copy_(total)


def all_gatherv(self, tensors, dim=0, sizes=None):
    if torch.is_tensor(tensors):
        return all_gatherv(self, [tensors])[0]
    torch.distributed.all_gather_object(
        everyone := [None] * self.world_size, tensors, self.cpu_group
    )
    return [torch.cat(parts) for parts in zip(*everyone, strict=True)]


def reduce_scatterv(self, tensor, dim=0, sizes=None):
    torch.distributed.all_reduce(total := tensor.clone(), group=self.cpu_group)
    return total.split(sizes or len(total) // self.world_size)[self.rank_in_group]
