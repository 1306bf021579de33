"""Lets vLLM 0.35's ordinary wheel generate on a CPU, with no compiled kernel."""


def hide_amx():
    """Where the processor has it, vLLM and SGLang choose compiled kernels."""
    import torch

    torch.cpu._is_amx_tile_supported = lambda: False


def platform():
    """vLLM calls this in each of its processes."""
    hide_amx()
    return f"{__name__}.plain.PlainCpu"
