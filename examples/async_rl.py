"""Asynchronous RL: a vLLM server generates all the time, and its weights change under it.

    export PYDIST_API_KEY=...
    vllm serve HuggingFaceTB/SmolLM2-135M-Instruct
    torchrun --nproc-per-node 2 examples/async_rl.py http://localhost:8000

The reward is for short answers. An answer may begin under one version and end under the next, so
each token is weighted by its importance ratio, and one that is too old is left out.
"""

import argparse
import json
import urllib.request
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from typing import Any

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import pydist

ANSWERS = 4
MOST_TOKENS = 24
GROUPS_IN_FLIGHT = 3
MOST_STALENESS = 2
WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def sample(url: str, prompt: list[int]) -> Any:
    """A group of answers. Each has its tokens, their log-probabilities, and their versions."""
    body = {
        "prompt": prompt,
        "n": ANSWERS,
        "max_tokens": MOST_TOKENS,
        "temperature": 1,
        "logprobs": 0,
        "return_token_ids": True,
        "return_weight_versions": True,
    }
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    with WITHOUT_PROXY.open(request) as reply:
        return json.load(reply)["choices"]


def learn(model: Any, prompt: list[int], answers: Any, step: int) -> dict[str, float]:
    """The gradient from one group of answers."""
    device = pydist.get_current_device()
    tokens = torch.zeros(ANSWERS, MOST_TOKENS, dtype=torch.int64, device=device)
    engine_logprobs = torch.zeros(ANSWERS, MOST_TOKENS, device=device)
    staleness = torch.full_like(tokens, -1)  # -1 is padding.
    for row, answer in enumerate(answers):
        length = len(answer["token_ids"])
        tokens[row, :length] = torch.tensor(answer["token_ids"])
        engine_logprobs[row, :length] = torch.tensor(answer["logprobs"]["token_logprobs"])
        for span in answer["weight_versions"]:
            staleness[row, span["start"] : span["end"]] = step - int(span["version"])
    is_token = staleness >= 0

    inputs = torch.cat([tokens.new_tensor(prompt).expand(ANSWERS, -1), tokens[:, :-1]], 1)
    logits = model(inputs, logits_to_keep=MOST_TOKENS).logits
    logprobs = logits.float().log_softmax(-1).gather(2, tokens[..., None])[..., 0]
    ratios = (logprobs - engine_logprobs).detach().exp().clamp(max=2)

    rewards = 1 - is_token.sum(1) / MOST_TOKENS
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    mask = is_token & (staleness <= MOST_STALENESS)
    loss = -(advantages[:, None] * ratios * logprobs * mask).sum() / is_token.sum()
    loss.backward()
    return {"reward": rewards.mean().item(), "staleness": staleness[is_token].float().mean().item()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()

    with pydist.process_group() as here, ThreadPoolExecutor(GROUPS_IN_FLIGHT) as pool:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
        chat = [{"role": "user", "content": "What is the capital of France?"}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            options.model, dtype=torch.float32
        )
        mesh = init_device_mesh(pydist.get_device().type, (here.world_size,))
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)

        with pydist.connect_engines(options.url, model) as engines:
            engines.update(version=0)
            running = {pool.submit(sample, options.url, prompt) for _ in range(GROUPS_IN_FLIGHT)}
            for step in range(options.steps):
                # Take any group that has ended, and start another in its place.
                finished = wait(running, return_when=FIRST_COMPLETED).done.pop()
                running.remove(finished)
                running.add(pool.submit(sample, options.url, prompt))

                metrics = pydist.average(learn(model, prompt, finished.result(), step))
                optimizer.step()
                optimizer.zero_grad()
                report = engines.update(version=step + 1, in_flight="keep", keep_kv_cache=True)
                if here.is_master:
                    print(
                        f"step {step}: reward {metrics['reward']:.2f}, "
                        f"tokens were {metrics['staleness']:.1f} versions old, "
                        f"the server paused for {report.paused_seconds:.2f} s",
                        flush=True,
                    )
            engines.verify()


if __name__ == "__main__":
    main()
