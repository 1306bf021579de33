"""Work on tensors within one process. Nothing here knows of process groups."""
