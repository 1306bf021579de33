"""Merges a peft model's adapters into what is sent. The model's own tensors stay as they are."""
