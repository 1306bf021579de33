import pytest

from tests.engines.servers import API_KEY, serving


@pytest.fixture(autouse=True)
def trainers_key(monkeypatch):
    """Trainers have the servers' key in their environment, as the README says."""
    monkeypatch.setenv("PYDIST_API_KEY", API_KEY)


@pytest.fixture(scope="session")
def llamas(tmp_path_factory):
    """On vLLM's Transformers backend.

    The second reloads layer by layer, does not say whether it sleeps, and has a KV cache that two
    long requests do not fit in.
    """
    flags = "--enable-lora --enable-sleep-mode --disable-log-stats --num-gpu-blocks-override=7"
    specs = ("llama", "-tp=2"), ("llama", *flags.split())
    yield from serving(tmp_path_factory, *specs, env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"})
