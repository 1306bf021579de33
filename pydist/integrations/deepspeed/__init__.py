"""DeepSpeed: recognises the placeholders that ZeRO stage 3 leaves in a model.

ZeRO-3 keeps each parameter's values in flat partitions, and leaves an empty tensor in the module.
pydist cannot read those partitions, so it refuses such a model and tells the user how to gather it.
Stages 1 and 2 keep whole parameters, and need nothing from here. DeepSpeed is never imported.
"""
