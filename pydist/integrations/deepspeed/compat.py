"""The private names that pydist uses of DeepSpeed, and the versions tested."""

from pydist.integrations.compat import Library

FULL_NUMEL = "ds_numel"
"""The attribute in which ZeRO-3 notes a parameter's real number of elements."""

DEEPSPEED = Library(
    "deepspeed",
    tested=("0.20", "0.20"),
    names=(f"deepspeed.runtime.zero.partition_parameters:Init.{FULL_NUMEL}",),
)
