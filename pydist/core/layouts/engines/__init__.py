"""How each training or inference engine cuts a model, a file for each. None is imported."""
