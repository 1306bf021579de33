"""SGLang: a client on the trainer, and what runs in its HTTP frontend and in its workers."""
