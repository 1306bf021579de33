"""Lets vLLM 0.35's ordinary wheel generate on a CPU, with no compiled kernel."""


def platform():
    """vLLM calls this in each of its processes."""
    return f"{__name__}.plain.PlainCpu"
