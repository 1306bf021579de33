"""With `keep_kv_cache`, no later request hits any of SGLang's other caches."""

import pytest

from tests.engines import other_caches
from tests.stacks.engines import STACKS

pytestmark = [
    pytest.mark.stacks,
    pytest.mark.wide,
    pytest.mark.skipif("sglang" not in STACKS, reason="not asked for"),
]


def test_a_hybrid_models_state(tmp_path):
    other_caches.check_a_hybrid_models_state(tmp_path, "sglang")


def test_encoded_pictures(tmp_path):
    other_caches.check_encoded_pictures(tmp_path, "sglang")
