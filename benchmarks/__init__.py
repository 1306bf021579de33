"""Ratios measured side by side in one run. `python -m benchmarks [suite ...]` runs them."""
