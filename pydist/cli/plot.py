"""Draws a plan as a matrix of who sends how much to whom."""

from pathlib import Path

import numpy as np

from pydist.core.errors import PydistError
from pydist.core.planning.summary import PlanSummary, in_units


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
