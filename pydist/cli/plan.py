"""`pydist plan`: what a reshard would move, from config.json alone."""

import argparse
import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pydist.checkpoint.formats.checkpoint import headers_in
from pydist.checkpoint.readers.folder import CONFIG, read_folder, read_json
from pydist.checkpoint.readers.hub import locate
from pydist.checkpoint.readers.reading import model_of_config, read_model
from pydist.cli.layout_string import layout_from_string
from pydist.core.dtypes import itemsize, usual_dtype
from pydist.core.errors import PydistError
from pydist.core.layouts.layout import Layout, index_of
from pydist.core.models.block_fp8 import scheme_in
from pydist.core.models.config import plain_config, stated_dtype, with_dtype
from pydist.core.models.spec import ModelSpec
from pydist.core.planning.pages import patch_share
from pydist.core.planning.plan import plan_reshard
from pydist.core.planning.summary import PlanSummary, in_units


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def _share(text: str) -> float:
    """A bare 1 could mean all or a hundredth."""
    with suppress(ValueError):
        number = float(text.strip().removesuffix("%"))
        if 0 <= number <= 100 and ("%" in text or number < 1):
            return number / 100 if "%" in text else number
    raise argparse.ArgumentTypeError(f"must be a share such as 0.01 or 1%, not {text!r}")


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
    parser.add_argument(
        "--changed",
        type=_share,
        metavar="SHARE",
        help="predict a run with delta, in which 0.01 or 1%% of the values change",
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


class _Delta(NamedTuple):
    moved_bytes: int
    cross_node_bytes: int
    predicted_seconds: float | None

    @classmethod
    def of(cls, summary: PlanSummary, changed: float, dtype: str) -> "_Delta":
        if itemsize(dtype) > 2:
            raise PydistError(f"a step changes nearly every {dtype}; add dtype=bfloat16 to --dst")
        share, seconds = patch_share(changed, dtype), summary.predicted_seconds
        moved, far = (round(share * x) for x in (summary.moved_bytes, summary.cross_node_bytes))
        return cls(moved, far, seconds and share * seconds)

    def __str__(self) -> str:
        time = f", in {self.predicted_seconds:.3g} s on that link" if self.predicted_seconds else ""
        far = f"of which {in_units(self.cross_node_bytes)} between nodes"
        return f"about {in_units(self.moved_bytes)}, {far}{time}"


def _with_stored_dtype(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A config that names no dtype, with that of the weights beside it if there are any."""
    with suppress(PydistError):  # A plan needs only the config.
        _, stored = read_folder(folder)
        if stored and not scheme_in(config):
            return with_dtype(config, usual_dtype(headers_in(stored).values()))
    return config


def _plan(arguments: argparse.Namespace) -> int:
    path = locate(arguments.model, weights=False)
    if path.is_dir() or path.suffix.lower() not in (".safetensors", ".bin", ".pt", ".pth"):
        config = plain_config(read_json(path / CONFIG if path.is_dir() else path))
        if path.is_dir() and not stated_dtype(config):
            config = _with_stored_dtype(config, path)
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
    changed, dtype = arguments.changed, index_of(dst).default_dtype
    delta = None if changed is None else _Delta.of(summary, changed, dtype)
    if arguments.plot:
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
        print(json.dumps(fields | ({"delta": delta._asdict()} if delta else {})))
    else:
        print(f"{'model':<22}{model.numel:,} parameters, {model.dtype}")
        print(f"{'source':<22}{_describe(arguments.src, src)}")
        print(f"{'destination':<22}{_describe(arguments.dst, dst)}")
        print(summary)
        if delta:
            print(f"{'with delta':<22}{delta}")
    return 0


def draw(summary: PlanSummary, title: str, path: Path) -> None:
    try:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator
    except ImportError:
        raise PydistError("--plot needs matplotlib; install pydist's `plot` extra") from None
    senders = [rank.rank for rank in summary.ranks if rank.src_bytes or rank.sent_bytes]
    receivers = [rank.rank for rank in summary.ranks if rank.dst_bytes]
    mebibytes = np.full((senders[-1] - senders[0] + 1, receivers[-1] - receivers[0] + 1), np.nan)
    kept = [(rank.rank, rank.rank, rank.kept_bytes) for rank in summary.ranks if rank.kept_bytes]
    for src, dst, nbytes in (*summary.links, *kept):
        mebibytes[src - senders[0], dst - receivers[0]] = nbytes / 2**20

    figure = Figure(figsize=(7.5, 6), layout="constrained")
    axes = figure.subplots()
    extent = (receivers[0] - 0.5, receivers[-1] + 0.5, senders[-1] + 0.5, senders[0] - 0.5)
    image = axes.imshow(mebibytes, vmin=0, extent=extent, aspect="auto", interpolation="nearest")
    totals = f"{in_units(summary.moved_bytes)} moved, {in_units(summary.kept_bytes)} kept in place"
    axes.set(title=f"{title}\n{totals}", xlabel="receiving rank", ylabel="sending rank")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    figure.colorbar(image, label="MiB")
    try:
        figure.savefig(path, dpi=150)
    except ValueError as error:
        raise PydistError(f"cannot draw to {path}: {error}") from None
