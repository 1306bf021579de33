"""Updates an engine that serves a quantised checkpoint, other than in block FP8.

Such a worker gets whole plain tensors. `compression.py` quantises them as the checkpoint was, in a
format that `formats.py` describes, and the engine's loader then takes them as it would from a file.

Scales of activations and of the KV cache were *calibrated* with data, so no trainer has them.
`checkpoint.py` reads them from the engine's files, and `limits.py` works out how far the weights
may move before those scales no longer fit. Both serve an engine in block FP8 too.
"""
