"""vLLM: a client on the trainer, and what runs in its scheduler's process and in its workers."""
