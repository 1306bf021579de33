"""`pydist plan`: what a reshard would move, from config.json alone."""

import argparse
import json
from pathlib import Path

from pydist.core.errors import PydistError
from pydist.core.formats.layout_string import layout_from_string
from pydist.core.layouts.layout import Layout
from pydist.core.models.config import plain_config
from pydist.core.models.spec import ModelSpec
from pydist.core.planning.plan import plan_reshard
from pydist.shell.checkpoints.folder import CONFIG, read_json
from pydist.shell.checkpoints.hub import locate
from pydist.shell.checkpoints.reading import model_of_config, read_model


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder, a config.json, a safetensors file or a hub name")
    parser.add_argument(
        "--src", required=True, help="such as megatron:tp=8,pp=4 or torch:dp=8,fsdp"
    )
    parser.add_argument("--dst", required=True, help="such as vllm:tp=4,dp=8 or vllm:tp=8,fp8")
    parser.add_argument("--disjoint", action="store_true", help="put --dst on ranks after --src's")
    parser.add_argument("--ranks-per-node", type=_positive, metavar="N", help="default: one node")
    parser.add_argument(
        "--link-gbps",
        type=float,
        metavar="G",
        help="predict the time, if each GPU has G gigabits a second to other nodes",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with every rank and link")
    parser.add_argument(
        "--plot",
        nargs="?",
        const="plan.png",
        metavar="FILE",
        help="draw who sends what to whom (default: plan.png)",
    )
    parser.set_defaults(run=_plan)


def _describe(text: str, layout: Layout) -> str:
    return f"{text} on ranks {layout.ranks[0]} to {layout.ranks[-1]}"


def _plan(arguments: argparse.Namespace) -> int:
    path = locate(arguments.model, weights=False)
    if path.is_dir() or path.suffix.lower() not in (".safetensors", ".bin", ".pt", ".pth"):
        config = plain_config(read_json(path / CONFIG if path.is_dir() else path))
        texts = (text.strip().lower() for text in (arguments.src, arguments.dst))
        by_roles = not all(text.startswith("torch") and "fp8" not in text for text in texts)
        model = ModelSpec.from_hf_config(config) if by_roles else model_of_config(config)
    else:
        model = read_model(path)
    src, dst = (layout_from_string(text, model) for text in (arguments.src, arguments.dst))
    if arguments.disjoint:
        dst = dst.with_ranks(len(src.ranks) + rank for rank in dst.ranks)
    size = max(src.ranks[-1], dst.ranks[-1]) + 1
    nodes = [rank // (arguments.ranks_per_node or size) for rank in range(size)]
    if arguments.link_gbps is not None and not arguments.ranks_per_node:
        raise PydistError("--link-gbps is for links between nodes; give --ranks-per-node too")
    summary = plan_reshard(src, dst, nodes=nodes).summary(link_gbps=arguments.link_gbps)
    if arguments.plot:
        from pydist.cli.plot import draw

        draw(summary, f"{arguments.src} to {arguments.dst}", Path(arguments.plot))
    if arguments.json:
        busiest = summary.busiest_link
        fields = {
            **dict(summary),
            "ranks": [rank._asdict() for rank in summary.ranks],
            "links": [link._asdict() for link in summary.links],
            "nodes": [node._asdict() for node in summary.nodes],
            "busiest_link": busiest and busiest._asdict(),
        }
        print(json.dumps(fields))
    else:
        print(f"{'model':<22}{model.numel:,} parameters, {model.dtype}")
        print(f"{'source':<22}{_describe(arguments.src, src)}")
        print(f"{'destination':<22}{_describe(arguments.dst, dst)}")
        print(summary)
    return 0
