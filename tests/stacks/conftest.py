import pytest

from tests.engines.conftest import llamas, trainers_key  # noqa: F401
from tests.engines.servers import serving
from tests.stacks.engines import ENGINES, tp


@pytest.fixture(scope="session", params=ENGINES)
def pair(request, tmp_path_factory):
    """A dense model and a mixture of experts, both at tp=2."""
    stack = request.param
    sleeps = ["--enable-sleep-mode"] * (stack != "sglang")
    specs = ("llama", tp(stack), *sleeps), ("qwen3_moe", tp(stack))
    yield from serving(tmp_path_factory, *specs, stack=stack)


@pytest.fixture
def dense(pair):
    return pair[0]
