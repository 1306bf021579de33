"""What a layout is: which boxes of which logical tensors each rank holds. It knows no plan."""
