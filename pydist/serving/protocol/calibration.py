"""Whether the scales that a quantised engine keeps still fit a trainer's weights.

Static scales of activations and of the KV cache were measured with data, on the weights of the
engine's checkpoint. No trainer has them, so they stay through updates. That is right while the
weights stay near the checkpoint's, as they do in fine-tuning. It is wrong for a checkpoint that
was smoothed or rotated, whose weights are another form of the trainer's, and for weights that have
grown: activations then leave the measured range, and are clipped.

Without data, the range of an activation can only be told from the weights that make it. So the
engine states *limits* on how the largest magnitudes of those weights may change, and each update
is held to them.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

from pydist.core.errors import abbreviate
from pydist.serving.protocol.steps import UnfitError

CALIBRATION = "calibration"
"""The name by which `allow_different` lifts the limits."""

WeightNames: TypeAlias = tuple[str, ...]


class MagnitudeFactor(NamedTuple):
    """One factor of a limited product: the largest magnitude in a set of weights."""

    names: WeightNames
    calibrated: float
    """That magnitude in the engine's checkpoint."""
    offset: float = 0.0
    """What the layer adds to its weights: 1 for a norm that is centred on zero."""


class ScaleLimit(NamedTuple):
    """Bounds on a product of factors, as multiples of what it was in the checkpoint."""

    scale: str
    """The name of a scale that depends on the product."""
    factors: tuple[MagnitudeFactor, ...]
    least: float = 0.0
    most: float | None = None


def watched_weights(limits: Iterable[ScaleLimit]) -> list[WeightNames]:
    """The sets of weights whose magnitudes the limits need, each set once."""
    return list(dict.fromkeys(factor.names for limit in limits for factor in limit.factors))


def require_fit(limits: Iterable[ScaleLimit], magnitudes: Mapping[WeightNames, float]) -> None:
    """Refuse weights that break a limit. `magnitudes` has the trainer's, for each watched set."""
    clauses = []
    for limit in limits:
        ratio = 1.0
        for factor in limit.factors:
            now = factor.offset + magnitudes[factor.names]
            at_calibration = factor.offset + factor.calibrated
            ratio *= now / at_calibration
        is_too_large = limit.most is not None and ratio > limit.most
        if ratio < limit.least or is_too_large:
            weights = " times ".join(factor.names[0] for factor in limit.factors)
            clauses.append(f"{weights} is {ratio:.2g} times as large (for {limit.scale})")
    if clauses:
        raise UnfitError(
            "its checkpoint's static scales were calibrated on other weights than the trainer's, "
            f"as when it was smoothed, and would no longer fit: {abbreviate(clauses, 3)}. Serve "
            "a checkpoint with dynamic scales, or one that was calibrated on these weights without "
            f"smoothing. If the old scales are meant, pass allow_different=['{CALIBRATION}']"
        )
