"""A model's logical tensors. Only this folder knows architectures, and it knows no layout."""
