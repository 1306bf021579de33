"""Which boxes of which logical tensors each rank holds. Only this package knows engines."""
