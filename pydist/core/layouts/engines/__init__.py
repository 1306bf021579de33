"""How each training or inference engine cuts a model. No engine is imported.

Each layout here is a table, which needs no process and no weights. It works from the *role* that a
model's family gives each tensor, such as "q" or "expert_down", so a new family needs no change
here. For every tensor it says three things: the engine's name for it, by which tensors with equal
names are fused; the rule by which it is cut; and the window that the rule gives each rank.

    tp_rules.py           The rules and the checks of sizes that both engines share.
    vllm.py               `VllmLayout`.
    megatron.py           `MegatronLayout`.
    megatron_live.py      The `MegatronLayout` of a running model.
    megatron_settings.py  Checks that Megatron computes what the model's config says.

To add an engine, subclass `GridLayout` in a new file, as vllm.py does.
"""
