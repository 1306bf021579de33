"""The `pydist` command. `plan` loads no torch."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from pydist.core.errors import PydistError
from pydist.core.formats.layout_string import explain, layout_from_string
from pydist.core.layouts.layout import Layout
from pydist.core.models.spec import ModelSpec
from pydist.core.planning.plan import plan_reshard
from pydist.shell.checkpoints.folder import CONFIG, locate, read_json


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pydist", description="Move weights between layouts.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    plan = commands.add_parser(
        "plan", help="show what a reshard would move, from config.json alone"
    )
    plan.add_argument("model", help="a folder, a config.json or a hub name")
    plan.add_argument("--src", required=True, help="such as megatron:tp=8,pp=4 or torch:dp=8,fsdp")
    plan.add_argument("--dst", required=True, help="such as vllm:tp=4,dp=8")
    plan.add_argument("--disjoint", action="store_true", help="put --dst on ranks after --src's")
    plan.add_argument("--ranks-per-node", type=_positive, metavar="N", help="default: one node")
    plan.add_argument("--json", action="store_true", help="print JSON, with every rank and link")
    plan.add_argument(
        "--plot",
        nargs="?",
        const="plan.png",
        metavar="FILE",
        help="draw who sends what to whom (default: plan.png)",
    )
    plan.set_defaults(run=_plan)

    doctor = commands.add_parser("doctor", help="report launcher, devices, native module, compiler")
    doctor.set_defaults(run=_doctor)

    demo = commands.add_parser("demo", help="reshard a real model between local processes")
    demo.add_argument("model", nargs="?", help="a folder or a hub name (default: SmolLM2-135M)")
    demo.set_defaults(run=_demo)
    return parser


def _describe(text: str, layout: Layout) -> str:
    return f"{text} on ranks {layout.ranks[0]} to {layout.ranks[-1]}"


def _plan(arguments: argparse.Namespace) -> int:
    path = locate(arguments.model, weights=False)
    model = ModelSpec.from_hf_config(read_json(path / CONFIG if path.is_dir() else path))
    src, dst = (layout_from_string(text, model) for text in (arguments.src, arguments.dst))
    if arguments.disjoint:
        dst = dst.with_ranks(len(src.ranks) + rank for rank in dst.ranks)
    size = max(src.ranks[-1], dst.ranks[-1]) + 1
    nodes = [rank // (arguments.ranks_per_node or size) for rank in range(size)]
    summary = plan_reshard(src, dst, nodes=nodes).summary()
    if arguments.plot:
        from pydist.cli.plot import draw

        draw(summary, f"{arguments.src} to {arguments.dst}", Path(arguments.plot))
    if arguments.json:
        busiest = summary.busiest_link
        fields = {
            **dict(summary),
            "ranks": [rank._asdict() for rank in summary.ranks],
            "links": [link._asdict() for link in summary.links],
            "busiest_link": busiest and busiest._asdict(),
        }
        print(json.dumps(fields))
    else:
        print(f"{'model':<22}{model.numel:,} parameters, {model.dtype}")
        print(f"{'source':<22}{_describe(arguments.src, src)}")
        print(f"{'destination':<22}{_describe(arguments.dst, dst)}")
        print(summary)
    return 0


def _doctor(_: argparse.Namespace) -> int:
    from pydist.cli.doctor import examine

    return 0 if examine() else 1


def _demo(arguments: argparse.Namespace) -> int:
    from pydist.cli.demo import run

    run(arguments.model)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (PydistError, ValidationError, OSError) as error:
        reason = explain(error) if isinstance(error, ValidationError) else error
        print(f"pydist: {reason}", file=sys.stderr)
        return 2
