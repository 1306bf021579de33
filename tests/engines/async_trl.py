"""TRL's own `AsyncGRPOTrainer` on a CPU. Its FlashAttention and its GPU's FLOPS have stand-ins."""

import os
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import torch

import pydist
from pydist.serving.client import ServerClient
from tests.engines.servers import build

STEPS = 3
LOGPROB_GAP = "sampling/sampling_logp_difference/max"


def varlen_attention(query, key, value, *, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """Causal attention of each segment, with the mask aligned at the bottom right."""
    outputs = []
    segments = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    for (first_query, end_query), (first_key, end_key) in segments:
        mask = torch.ones(end_query - first_query, end_key - first_key, dtype=torch.bool)
        output = torch.nn.functional.scaled_dot_product_attention(
            query[first_query:end_query].transpose(0, 1),
            key[first_key:end_key].transpose(0, 1),
            value[first_key:end_key].transpose(0, 1),
            attn_mask=mask.tril(mask.shape[1] - mask.shape[0]),
            scale=softmax_scale,
            enable_gqa=True,
        )
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


def first_token(completion_ids, **_):
    """A reward. The rollout loop's process imports it from here."""
    return [float(ids[0]) for ids in completion_ids]


def train(rank, folder, url, options=None, peft_config=None):
    os.environ["HF_HUB_OFFLINE"] = "1"
    import datasets
    import trl
    from trl.trainer import async_grpo_trainer

    async_grpo_trainer._flash_attn = lambda: SimpleNamespace(
        flash_attn_varlen_func=varlen_attention
    )
    async_grpo_trainer.get_peak_flops_per_device = lambda *_: None
    pydist.use_in_trl(**options or {})
    prompts = [[{"role": "user", "content": f"w{50 + number}"}] for number in range(8)]
    trainer = trl.AsyncGRPOTrainer(
        model=str(folder / "model"),
        reward_funcs=first_token,
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
        peft_config=peft_config,
        args=trl.AsyncGRPOConfig(
            output_dir=folder / "out",
            use_cpu=True,
            bf16=False,
            vllm_server_base_url=url,
            max_steps=STEPS,
            learning_rate=1e-4,
            temperature=0.9,  # So the loop asks for the server's settings.
            num_generations=4,
            max_concurrent_rollouts=8,
            max_completion_length=12,
            token_budget=64,
            save_strategy="no",
        ),
    )
    own_send = ServerClient.send
    with mock.patch.object(ServerClient, "send", autospec=True, side_effect=own_send) as send:
        trainer.train()
    pauses = [sent.args[1] for sent in send.call_args_list if sent.args[1].name == "pause"]
    assert {(pause.in_flight, pause.keep_kv_cache) for pause in pauses} == {("keep", True)}

    # It syncs before the first step, and after each.
    assert trainer.pydist_engines.status() == {url: ("current", STEPS + 1)}
    trainer.pydist_engines.verify()
    first_log = trainer.state.log_history[0]
    assert first_log["pydist/seconds"] > 0
    assert first_log[LOGPROB_GAP] < 1e-3, "the first samples are not the trainer's policy's"
    if peft_config is None:
        assert not trainer.model.lm_head.weight.equal(build("llama", 0).lm_head.weight)
