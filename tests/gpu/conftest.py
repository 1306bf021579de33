import pytest
import torch

from tests.gpu.cards import assert_contexts_only_on, gpu


@pytest.fixture(autouse=True)
def _kernels_only(monkeypatch):
    assert torch.cuda.is_available(), "these tests need a GPU, or `python -m tests.card`"
    monkeypatch.setenv("PYDIST_REQUIRE_KERNELS", "1")
    yield
    assert_contexts_only_on(gpu())


@pytest.fixture
def device():
    return gpu()
