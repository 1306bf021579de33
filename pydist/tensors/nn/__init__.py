"""What `pydist.nn` exports: helpers for modules and tensors that need no plan."""
