"""`pydist plan`: what a reshard would move, from config.json alone."""

import argparse
import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from pydist.checkpoint.formats.file_names import CONFIG
from pydist.checkpoint.readers.huggingface import read_folder, read_json
from pydist.checkpoint.readers.reading import model_of_config, read_model
from pydist.checkpoint.storage.lookup import find_path
from pydist.checkpoint.storage.paths import StoredPath
from pydist.cli.help import describe
from pydist.cli.layout_string import layout_from_string
from pydist.core.dtypes import itemsize, usual_dtype
from pydist.core.errors import PydistError
from pydist.core.layouts.layout import index_of
from pydist.core.models.block_fp8 import scheme_in
from pydist.core.models.config import plain_config, stated_dtype, with_dtype
from pydist.core.models.spec import ModelSpec
from pydist.core.planning.pages import patch_share
from pydist.core.planning.plan import plan_reshard
from pydist.core.planning.summary import PlanSummary, in_units

_WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
_LABEL_WIDTH = 22


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def _share(text: str) -> float:
    """Parse a fraction or a percentage. A bare 1 is refused: it could mean all or a hundredth."""
    with suppress(ValueError):
        number = float(text.strip().removesuffix("%"))
        if "%" in text and 0 <= number <= 100:
            return number / 100
        if 0 <= number < 1:
            return number
    raise argparse.ArgumentTypeError(f"must be a share such as 0.01 or 1%, not {text!r}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `pydist plan`."""
    describe(
        parser,
        "Show what moving a model from one layout to another would take: each side's memory, the "
        "bytes that move, and the busiest link. It needs only the model's config.json, and no GPU.",
        {
            "A Megatron trainer and vLLM on the same 8 GPUs": (
                "pydist plan Qwen/Qwen3-8B --src megatron:tp=4,pp=2 --dst vllm:tp=2,dp=4"
            ),
            "The time of an update to another node": (
                "pydist plan Qwen/Qwen3-8B --src torch:dp=8,fsdp --dst vllm:tp=8 \\\n"
                "      --disjoint --ranks-per-node 8 --link-gbps 400"
            ),
        },
    )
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


class _DeltaEstimate(NamedTuple):
    """What a run with delta would move. The fields are keys of the JSON output."""

    moved_bytes: int
    cross_node_bytes: int
    predicted_seconds: float | None

    @classmethod
    def of(cls, summary: PlanSummary, changed: float, dtype: str) -> Self:
        """Scale a full run down, for a step in which the share `changed` of the values change."""
        if itemsize(dtype) > 2:
            raise PydistError(f"a step changes nearly every {dtype}; add dtype=bfloat16 to --dst")
        share = patch_share(changed, dtype)
        full_seconds = summary.predicted_seconds
        return cls(
            moved_bytes=round(share * summary.moved_bytes),
            cross_node_bytes=round(share * summary.cross_node_bytes),
            predicted_seconds=None if full_seconds is None else share * full_seconds,
        )

    def __str__(self) -> str:
        text = (
            f"about {in_units(self.moved_bytes)}, "
            f"of which {in_units(self.cross_node_bytes)} between nodes"
        )
        if self.predicted_seconds:
            text += f", in {self.predicted_seconds:.3g} s on that link"
        return text


def _plan(arguments: argparse.Namespace) -> int:
    needs_family = _needs_family(arguments.src) or _needs_family(arguments.dst)
    model = _model_at(arguments.model, needs_family=needs_family)
    src = layout_from_string(arguments.src, model)
    dst = layout_from_string(arguments.dst, model)
    if arguments.disjoint:
        dst = dst.with_ranks(len(src.ranks) + rank for rank in dst.ranks)

    if arguments.link_gbps is not None and not arguments.ranks_per_node:
        raise PydistError("--link-gbps is for links between nodes; give --ranks-per-node too")
    world_size = max(src.ranks[-1], dst.ranks[-1]) + 1
    ranks_per_node = arguments.ranks_per_node or world_size
    nodes = [rank // ranks_per_node for rank in range(world_size)]
    summary = plan_reshard(src, dst, nodes=nodes).summary(link_gbps=arguments.link_gbps)

    delta = None
    if arguments.changed is not None:
        delta = _DeltaEstimate.of(summary, arguments.changed, index_of(dst).default_dtype)
    if arguments.plot:
        _draw(summary, f"{arguments.src} to {arguments.dst}", Path(arguments.plot))

    if arguments.json:
        print(_as_json(summary, delta))
        return 0
    _print_line("model", f"{model.numel:,} parameters, {model.dtype}")
    _print_line("source", f"{arguments.src} on ranks {src.ranks[0]} to {src.ranks[-1]}")
    _print_line("destination", f"{arguments.dst} on ranks {dst.ranks[0]} to {dst.ranks[-1]}")
    print(summary)
    if delta:
        _print_line("with delta", str(delta))
    return 0


def _needs_family(layout_text: str) -> bool:
    """Whether a layout must know its tensors' roles. A plain torch layout needs only shapes."""
    text = layout_text.strip().lower()
    return not text.startswith("torch") or "fp8" in text


def _model_at(name: str, *, needs_family: bool) -> ModelSpec:
    """The model of a folder, a config, a weights file or a hub name. No weights are downloaded."""
    path = find_path(name, weights=False)
    is_folder = path.is_dir()
    if not is_folder and path.suffix.lower() in _WEIGHTS_SUFFIXES:
        return read_model(path)
    config = plain_config(read_json(path / CONFIG if is_folder else path))
    if is_folder and not stated_dtype(config):
        config = _with_stored_dtype(config, path)
    return ModelSpec.from_hf_config(config) if needs_family else model_of_config(config)


def _with_stored_dtype(config: dict[str, Any], folder: StoredPath) -> dict[str, Any]:
    """A config that names no dtype, with that of the weights beside it if there are any."""
    with suppress(PydistError):  # A plan needs only the config.
        _, stored = read_folder(folder)
        if stored and not scheme_in(config):
            return with_dtype(config, usual_dtype(stored.headers.values()))
    return config


def _print_line(label: str, text: str) -> None:
    print(f"{label:<{_LABEL_WIDTH}}{text}")


def _as_json(summary: PlanSummary, delta: _DeltaEstimate | None) -> str:
    """The summary, with each of its rows as an object and not as a list."""
    fields = dict(summary)
    fields["ranks"] = [rank._asdict() for rank in summary.ranks]
    fields["links"] = [link._asdict() for link in summary.links]
    fields["nodes"] = [node._asdict() for node in summary.nodes]
    busiest = summary.busiest_link
    fields["busiest_link"] = busiest._asdict() if busiest else None
    if delta:
        fields["delta"] = delta._asdict()
    return json.dumps(fields)


def _draw(summary: PlanSummary, title: str, path: Path) -> None:
    """Draw who sends how much to whom, as a matrix with a row for each sender."""
    try:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator
    except ImportError:
        raise PydistError("--plot needs matplotlib; install pydist's `plot` extra") from None

    senders = [rank.rank for rank in summary.ranks if rank.src_bytes or rank.sent_bytes]
    receivers = [rank.rank for rank in summary.ranks if rank.dst_bytes]
    row_count = senders[-1] - senders[0] + 1
    column_count = receivers[-1] - receivers[0] + 1
    mebibytes = np.full((row_count, column_count), np.nan)  # NaN is drawn blank.
    kept = [(rank.rank, rank.rank, rank.kept_bytes) for rank in summary.ranks if rank.kept_bytes]
    for src, dst, nbytes in (*summary.links, *kept):
        mebibytes[src - senders[0], dst - receivers[0]] = nbytes / 2**20

    figure = Figure(figsize=(7.5, 6), layout="constrained")
    axes = figure.subplots()
    # Left, right, bottom and top, so that each cell is centred on its ranks.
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
