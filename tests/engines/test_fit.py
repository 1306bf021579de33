"""A live vLLM is refused where a trainer's weights would make it wrong, and nowhere else."""

import pytest

from tests.engines import fit

pytestmark = [
    pytest.mark.engines,
    pytest.mark.filterwarnings("ignore:vLLM reloads layer by layer"),
]


def test_another_function(llamas):
    fit.another_function_is_refused(llamas[0].url)


@pytest.mark.parametrize("index", [0, 1], ids=["shard to shard", "whole"])
def test_tensors_that_reach_no_engine(llamas, index):
    fit.a_trained_tensor_must_reach_it(llamas[index].url)


def test_labels(llamas):
    fit.the_label_follows_the_weights(llamas[0].url)


def test_adapters(llamas, tmp_path):
    fit.others_adapters_are_spared(llamas[1].url, tmp_path)
