"""pydist beside the real transformers, vLLM and megatron-core, on tiny models."""
