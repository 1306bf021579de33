"""The entry point that every vLLM process runs. Outside the package, it loads nothing."""

from contextlib import suppress


def register() -> None:
    """Only names the backend, which vLLM imports if it is chosen."""
    # An older vLLM has no such registry, and any raises if this runs a second time.
    with suppress(ImportError, ValueError):
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory

        WeightTransferEngineFactory.register_engine("pydist", "pydist.engines.worker", "Worker")
