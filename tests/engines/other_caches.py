"""What an engine caches besides attention's KV: a hybrid model's state, and encoded pictures."""

import base64
import io
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from PIL import Image

import pydist
from tests.engines import in_flight
from tests.engines.in_flight import KEEP_KV, Stream, ask, cached_tokens, fate_of
from tests.engines.servers import PROMPT, Server, assert_serves, build, call, gap

_TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '[IMG]' }} {% endfor %}{% endfor %}"
)
_SPECIAL_TOKENS = ["[UNK]", "[BOS]", "[EOS]", "[IMG]", "[IMG_BREAK]", "[IMG_END]"]
_SIDE = 96
"""A picture is 12 by 12 patches, and so takes ten chunks of a prompt."""
_CHUNK = 16


@contextmanager
def _running(server):
    try:
        yield server.start().wait().url
    finally:
        server.end()


def hybrid(seed):
    layers = ["conv", "full_attention"]
    widths = {"conv_dim": 128, "block_dim": 128, "block_auto_adjust_ff_dim": False}
    return build("lfm2", seed, layer_types=layers, **widths)


def check_a_hybrid_models_state(folder, stack=None):
    model = hybrid(1)
    model.save_pretrained(folder / "model")
    flags = ["--skip-tokenizer-init", "--dtype=float32"]
    if stack == "sglang":
        flags += ["--disable-overlap-schedule", "--max-mamba-cache-size=32"]
    else:
        flags += ["--enable-prefix-caching"]
    env = {"SGLANG_MAMBA_CONV_DTYPE": "float32"}
    server = Server(folder, folder / "model", *flags, stack=stack, env=env)
    with _running(server) as url, pydist.connect_engines(url, model) as engines:
        assert_serves(url, model)
        cached_tokens(url, PROMPT)
        running = Stream(url, 150, PROMPT + PROMPT[:9]).reach(1)
        assert cached_tokens(url, PROMPT + PROMPT[1:9]) >= 256
        in_flight.freeze(url)
        model.load_state_dict(hybrid(2).state_dict())
        engines.update(**KEEP_KV)
        in_flight.thaw(url)

        tokens, logprobs = running.result()
        fate = fate_of(hybrid(1), model, running.prompt, tokens, logprobs)
        assert fate == "kept", fate
        for prompt in (PROMPT + PROMPT[2:9], running.prompt + tokens + PROMPT[:3]):
            assert gap(model, *ask(url, prompt), prompt) < 1e-4


def _seeing_model(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "head_dim": 32}
    sizes |= {"num_hidden_layers": 1, "initializer_range": 0.1}
    config = transformers.LlavaConfig(
        vision_config=transformers.PixtralVisionConfig(image_size=_SIDE, patch_size=8, **sizes),
        text_config=transformers.MistralConfig(
            vocab_size=64,
            num_key_value_heads=2,
            max_position_embeddings=512,
            sliding_window=None,
            **sizes,
        ),
        image_token_index=_SPECIAL_TOKENS.index("[IMG]"),
        vision_feature_layer=-1,
        vision_feature_select_strategy="full",
    )
    return transformers.LlavaForConditionalGeneration(config).eval()


def _processor():
    words = _SPECIAL_TOKENS + [f"w{number}" for number in range(64 - len(_SPECIAL_TOKENS))]
    vocabulary = {word: number for number, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.add_special_tokens(_SPECIAL_TOKENS)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="[BOS]", eos_token="[EOS]", pad_token="[UNK]"
    )
    tokenizer.chat_template = _TEMPLATE
    images = transformers.PixtralImageProcessor(
        size={"longest_edge": _SIDE}, patch_size={"height": 8, "width": 8}
    )
    return transformers.PixtralProcessor(images, tokenizer, patch_size=8, chat_template=_TEMPLATE)


def _look_at(url, name, seed):
    """The log-probability of the first token of the answer about a random picture."""
    pixels = np.random.default_rng(seed).integers(0, 256, (_SIDE, _SIDE, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    picture = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    content = [{"type": "image_url", "image_url": {"url": picture}}, {"type": "text", "text": "w1"}]
    body = {"model": name, "messages": [{"role": "user", "content": content}]}
    body |= {"max_tokens": 1, "temperature": 0, "logprobs": True, "top_logprobs": 1}
    (choice,) = call(url, "v1/chat/completions", body)["choices"]
    return choice["logprobs"]["content"][0]["logprob"]


def check_encoded_pictures(folder, stack=None):
    """The oracle is the engine itself, after an update that has emptied all its caches."""
    model, name = _seeing_model(1), str(folder / "model")
    model.save_pretrained(name)
    _processor().save_pretrained(name)
    flags = [f"--max-num-batched-tokens={_CHUNK}", "--max-num-seqs=4"]
    if stack == "sglang":
        flags = [f"--chunked-prefill-size={_CHUNK}", "--mm-attention-backend=sdpa"]
    server = Server(folder, name, "--dtype=float32", *flags, stack=stack)

    with _running(server) as url, pydist.connect_engines(url, model) as engines:
        before = _look_at(url, name, 0)
        # Only the encoder changes, so an answer that hits what it has cached stays as it was.
        model.model.vision_tower.load_state_dict(_seeing_model(2).model.vision_tower.state_dict())
        engines.update(**KEEP_KV)
        after = _look_at(url, name, 0)
        engines.update()
        assert after == pytest.approx(_look_at(url, name, 0), abs=1e-5)
        assert after != pytest.approx(before, abs=1e-3)

        # Most of these updates find a request halfway through its picture. They change no weight.
        is_over = threading.Event()

        def keep_looking(first_seed):
            seeds = itertools.takewhile(lambda _: not is_over.is_set(), itertools.count(first_seed))
            return {seed: _look_at(url, name, seed) for seed in seeds}

        with ThreadPoolExecutor() as pool:
            lookers = [pool.submit(keep_looking, first_seed) for first_seed in (1000, 2000)]
            try:
                for _ in range(8):
                    in_flight.wait_until(lambda: in_flight.status_of(url).activity.is_busy)
                    engines.update(**KEEP_KV)
            finally:
                is_over.set()
        engines.update()
        for seed, logprob in (lookers[0].result() | lookers[1].result()).items():
            assert logprob == pytest.approx(_look_at(url, name, seed), abs=1e-4)
