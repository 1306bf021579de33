"""After an update, a quantised server generates as if it had just loaded those weights."""

import pytest

from tests.engines.requantizing import (
    calibrated_block_fp8,
    compressed,
    fp8_by_tensor,
    in_format,
    plain,
    serve_and_update,
)

WIDE = [pytest.mark.wide, pytest.mark.stacks]
CASES = [
    pytest.param(
        compressed,
        "-tp=2",
        "compressed-tensors",
        id="compressed-tensors",
        marks=pytest.mark.engines,
    ),
    pytest.param(
        calibrated_block_fp8, "--enable-lora", "--enable-lora", id="block-lora", marks=WIDE
    ),
    pytest.param(calibrated_block_fp8, "-pp=2", "", id="block", marks=WIDE),
    pytest.param(calibrated_block_fp8, "--cpu-offload-gb=1", "offload", id="offload", marks=WIDE),
    *(
        pytest.param(in_format(name), "-tp=2", "quantisation", id=name, marks=WIDE)
        for name in ("awq", "gptq", "modelopt-mixed")
    ),
    pytest.param(plain, "--quantization=fp8_per_tensor", "quantisation", id="online", marks=WIDE),
    pytest.param(fp8_by_tensor, "-pp=2", "quantisation, fp8", id="by-tensor", marks=WIDE),
]


@pytest.mark.parametrize(("save", "flag", "cause"), CASES)
def test_it_ends_as_a_fresh_engine(save, flag, cause, tmp_path):
    serve_and_update(
        tmp_path, save, cause, flag, "--enable-sleep-mode", "--no-enable-prefix-caching"
    )
