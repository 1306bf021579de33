"""DeepSpeed: reads and writes ZeRO's partitions in place. DeepSpeed is never imported.

Stage 3 flattens each parameter, keeps this rank's *partition* of it, and leaves an empty
placeholder in the module. Stages 1 and 2 keep whole parameters. In every stage the optimizer steps
flat float32 *masters*, and overwrites the weights with those after each step.

`zero` makes shard views of the partitions, and carries a write on to the masters. The optimizers'
state is read in `checkpoint/state/entries/deepspeed_optimizers.py`.
"""
