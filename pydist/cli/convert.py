"""`pydist convert`: any checkpoint as a Hugging Face folder, in its own dtype or another."""

import argparse

from pydist.cli.help import describe
from pydist.core.errors import PydistError
from pydist.core.models.block_fp8 import BlockFp8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `pydist convert`."""
    describe(
        parser,
        "Write a checkpoint as a Hugging Face folder, in bounded memory and with no GPU. It reads "
        "Hugging Face models, published versions, and what DCP, torchtitan, accelerate, Lightning, "
        "DeepSpeed, Megatron and verl save. Under torchrun, the ranks share the work.",
        {
            "A trainer's folder that has no config of its own": (
                "pydist convert checkpoints/iter_0001000 exported --model Qwen/Qwen3-8B"
            ),
            "A hub model in block FP8": "pydist convert Qwen/Qwen3-8B qwen3-fp8 --fp8",
        },
    )
    parser.add_argument(
        "src", help="a folder, a safetensors file, a hub name or a Publisher's place"
    )
    parser.add_argument("dst", help="the folder to write")
    parser.add_argument("--revision", help="a published version, or a hub name's revision")
    parser.add_argument(
        "--model", metavar="NAME", help="a folder or a hub name with the config, if SRC has none"
    )
    parser.add_argument(
        "--entry", metavar="PATH", help="which module, if a DCP folder has several: critic.model"
    )
    parser.add_argument(
        "--allow-different",
        action="append",
        default=[],
        metavar="NAME",
        help="a setting, such as rope_theta, in which the written config is meant to differ",
    )
    parser.add_argument(
        "--leave-out",
        action="append",
        default=[],
        metavar="PATTERN",
        help="stored tensors that the config has no place for, and that are not to be written",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace what DST holds, even if that loses it"
    )
    output_format = parser.add_mutually_exclusive_group()
    output_format.add_argument("--dtype", help="cast, or dequantise, every floating tensor to this")
    output_format.add_argument("--fp8", action="store_true", help="quantise in blocks of 128 x 128")
    parser.add_argument(
        "--only", action="append", metavar="PATTERN", help="with --fp8: the weights to quantise"
    )
    parser.add_argument(
        "--skip",
        action="append",
        metavar="PATTERN",
        help="with --fp8: weights to leave unquantised",
    )
    parser.set_defaults(run=_convert)


def _convert(arguments: argparse.Namespace) -> int:
    if (arguments.only or arguments.skip) and not arguments.fp8:
        raise PydistError("--only and --skip go with --fp8; --leave-out drops tensors")
    from pydist.checkpoint.converting import convert
    from pydist.shell.process import process_group

    scheme = BlockFp8(only=arguments.only, skip=arguments.skip or ()) if arguments.fp8 else None
    with process_group("gloo") as setting:
        tensor_count = convert(
            arguments.src,
            arguments.dst,
            arguments.dtype,
            scheme,
            arguments.revision,
            arguments.model,
            entry=arguments.entry,
            leave_out=arguments.leave_out,
            allow_different=arguments.allow_different,
            overwrite=arguments.overwrite,
        )
    if setting.is_master:
        print(f"wrote {tensor_count} tensors to {arguments.dst}")
    return 0
