"""A few GRPO steps on an FSDP2 trainer, with a live vLLM server that follows it.

    export PYDIST_API_KEY=...
    vllm serve HuggingFaceTB/SmolLM2-135M-Instruct
    torchrun --nproc-per-node 2 examples/grpo.py http://localhost:8000 --save runs/grpo

The reward is for short answers. With --save, it can be stopped at any moment. Run it again, with
any number of ranks, and it goes on from the last step that it saved. `make demo-rl` also starts the
server.
"""

import argparse
import json
import urllib.request
from contextlib import ExitStack
from typing import Any

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import pydist

QUESTIONS = ["What is the capital of France?", "What colour is grass?", "What is two plus two?"]
ANSWERS = 6
MOST_TOKENS = 16
WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def sample(url: str, prompt: list[int], seed: int) -> list[tuple[list[int], list[float]]]:
    """Each answer's tokens, and the engine's log-probabilities of them."""
    body = {
        "prompt": prompt,
        "n": ANSWERS,
        "max_tokens": MOST_TOKENS,
        "seed": seed,
        "temperature": 1,
        "logprobs": 0,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }
    data = json.dumps(body).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", data, headers)
    with WITHOUT_PROXY.open(request) as reply:
        choices = json.load(reply)["choices"]
    return [(choice["token_ids"], choice["logprobs"]["token_logprobs"]) for choice in choices]


def learn(model: Any, url: str, prompt: list[int], seed: int) -> dict[str, float]:
    """The gradient from one group of answers. They are on policy, so no ratio needs clipping."""
    answers = sample(url, prompt, seed)
    device = pydist.get_current_device()

    # Each answer is a row, padded to MOST_TOKENS.
    tokens = torch.zeros(ANSWERS, MOST_TOKENS, dtype=torch.int64, device=device)
    engine_logprobs = torch.zeros(ANSWERS, MOST_TOKENS, device=device)
    for row, (answer, answer_logprobs) in enumerate(answers):
        tokens[row, : len(answer)] = torch.tensor(answer)
        engine_logprobs[row, : len(answer)] = torch.tensor(answer_logprobs)
    lengths = torch.tensor([len(answer) for answer, _ in answers], device=device)
    mask = torch.arange(MOST_TOKENS, device=device) < lengths[:, None]

    prompts = tokens.new_tensor(prompt).expand(ANSWERS, -1)
    inputs = torch.cat([prompts, tokens[:, :-1]], 1)
    logits = model(inputs, logits_to_keep=MOST_TOKENS).logits
    logprobs = logits.float().log_softmax(-1).gather(2, tokens[..., None])[..., 0]

    rewards = 1 - lengths / MOST_TOKENS
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    loss = -(advantages[:, None] * logprobs * mask).sum() / mask.sum()
    loss.backward()

    # The gap is small only if the engine has the trainer's weights.
    gap = (logprobs - engine_logprobs)[mask].abs().max()
    return {"reward": rewards.mean().item(), "gap": gap.item()}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--steps", type=int, help="how many to take in all, with those saved")
    length.add_argument("--more", type=int, default=5, help="how many to take now (default: 5)")
    parser.add_argument("--save", help="a folder or a bucket's URL to save to, and to resume from")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    with pydist.process_group() as here, ExitStack() as cleanup:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            options.model, dtype=torch.float32
        )
        mesh = init_device_mesh(pydist.get_device().type, (here.world_size,))
        as_served = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=mesh, mp_policy=as_served)
        optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

        state = {"model": model, "optimizer": optimizer}
        saves = None
        if options.save:
            # Leaving its block waits for the last save, which runs in the background.
            saves = cleanup.enter_context(pydist.CheckpointManager(options.save, keep=2))
        first = 0
        if saves and saves.latest() is not None:
            first = saves.load(state)["step"]
            if here.is_master:
                print(f"resuming {options.save} at step {first}", flush=True)
        last = first + options.more if options.steps is None else max(first, options.steps)

        with pydist.connect_engines(options.url, model, delta=True) as engines:
            # Whatever the server had, it now has the trainer's weights, and patches can follow.
            engines.update(version=first)
            for step in range(first, last):
                chat = [{"role": "user", "content": QUESTIONS[here.rank % len(QUESTIONS)]}]
                prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
                metrics = pydist.average(learn(model, options.url, prompt["input_ids"], 9 * step))
                optimizer.step()
                optimizer.zero_grad()
                sync = engines.update(version=step + 1).metrics()
                if saves:
                    saves.save(step + 1, state | {"step": step + 1})
                if here.is_master:
                    print(
                        f"step {step}: reward {metrics['reward']:.2f}, "
                        f"{sync['pydist/changed_share']:.1%} changed, "
                        f"{sync['pydist/wire_bytes'] / 1e6:.1f} MB sent, "
                        f"sync {sync['pydist/seconds']:.2f} s, "
                        f"logprob gap {metrics['gap']:.1e}",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
