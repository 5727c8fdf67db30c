"""Range checks on input statistics, which detect wrong units, outliers and failed sensors.

Each statistic has an upper and a lower limit. Its *normalised deviation* is 0 at an anchor within
the training data, and 1 at the limit.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from keras import ops

from keras_credal._backend import Tensor
from keras_credal._ood._columns import SortedColumns
from keras_credal._ood._downsampled_input import (
    MAX_CHANNELS,
    MIN_VALUE_COUNT,
    count_values,
    is_table,
)
from keras_credal._ood._groups import MIN_GROUP_SIZE
from keras_credal._ood._signal import NEAR_ZERO, Namespace, Shape, replace_nan

HEADROOM = 2.5
"""The minimum ratio of a limit's distance from the centre to that of the training extreme."""

_MAX_HEADROOM = 20.0
"""The maximum ratio, for heavy-tailed columns whose tails extend beyond the sample."""

_SMALL_SAMPLE_SIZE = 50
"""Headroom increases by this divided by the row count: small samples underestimate a range."""

_SIZE_DIVISOR = 4.0
"""The lower limit of a size is its training minimum divided by at least this factor."""

_PADDED_LEVEL_FACTOR = 1 / 256
"""Scales a padded channel's lower limit, because a short sequence can be small by chance."""


class Extremes(NamedTuple):
    """Counts an input's statistics: `levels`, such as columns, then non-negative `sizes`.

    - `table`: the columns, and their peak-to-peak range.
    - `grid`: each channel's maximum, and each channel's peak-to-peak range.
    - `padded`: each channel's magnitude, and their maximum. Both are invariant to zero padding.
    - `gappy`: the same, but values may be missing.
    """

    kind: Literal["table", "grid", "padded", "gappy"]
    levels: int
    sizes: int


def describe_extremes(shape: Shape, allow_missing: bool) -> Extremes:
    if is_table(shape):
        return Extremes("table", count_values(shape), int(count_values(shape) >= MIN_VALUE_COUNT))
    channels = shape[-1] if len(shape) > 1 and shape[-1] and shape[-1] <= MAX_CHANNELS else 1
    if None in shape or allow_missing:
        return Extremes("gappy" if allow_missing else "padded", channels, 1)
    return Extremes("grid", channels, channels)


def compute_extremes(x: Tensor, shape: Shape, allow_missing: bool) -> Tensor:
    """Returns `(batch, levels + sizes)` statistics. A size is NaN if any value is missing."""
    kind, count, has_size = describe_extremes(shape, allow_missing)
    if kind == "table":
        levels = x if x.ndim == 2 else ops.reshape(x, (-1, count))
        if not has_size:
            return levels
        sizes = ops.max(levels, 1, keepdims=True) - ops.min(levels, 1, keepdims=True)
    elif kind == "grid":
        levels = _reduce_by_channel(ops.max, x, count)
        sizes = levels - _reduce_by_channel(ops.min, x, count)
    else:
        known = replace_nan(x, ops) if allow_missing else x
        levels = _reduce_by_channel(ops.max, ops.abs(known), count)
        sizes = ops.max(levels, axis=1, keepdims=True)
    if allow_missing:
        total = _reduce_by_channel(ops.sum, ops.abs(x), 1)
        sizes = ops.where(total >= 0, sizes, total)
    return ops.concatenate([levels, sizes], axis=1)


def _reduce_by_channel(reduce: Any, x: Tensor, channels: int) -> Tensor:
    if channels > 1 or (x.ndim > 2 and x.shape[-1] == 1):
        return reduce(x, axis=tuple(range(1, x.ndim - 1)))
    return ops.reshape(reduce(x, axis=tuple(range(1, x.ndim))), (-1, 1))


class Limits(NamedTuple):
    """Two entries for each statistic: for each input, the upper limits and then the lower ones."""

    anchors: Tensor
    slopes: Tensor
    """The reciprocal of the signed distance from anchor to limit."""


def make_unfitted(inputs: Sequence[Extremes]) -> Limits:
    count = 2 * sum(levels + sizes for _, levels, sizes in inputs)
    return Limits(np.zeros(count, "float32"), np.full(count, NEAR_ZERO, "float32"))


def compute_normalized_deviations(
    limits: Limits, extremes: Sequence[Tensor], xp: Namespace
) -> Tensor:
    """Returns each statistic's deviation towards each limit: 0 at the anchor, 1 at the limit."""
    repeated = xp.concatenate([x for x in extremes for _ in range(2)], axis=1)
    return (repeated - limits.anchors) * limits.slopes


def fit_limits(
    inputs: Sequence[Extremes], extremes: Sequence[np.ndarray], repeats: np.ndarray
) -> Limits:
    """Fits limits on five or more distinct examples. `repeats` counts each one's occurrences."""
    pairs = zip(inputs, extremes, strict=True)
    anchors, spans = np.concatenate([_fit_input(*pair, repeats) for pair in pairs], axis=1)
    slopes = np.divide(
        1, spans, out=np.full_like(spans, NEAR_ZERO), where=np.abs(spans) > NEAR_ZERO
    )
    return Limits(anchors.astype("float32"), slopes.astype("float32"))


def _fit_input(described: Extremes, x: np.ndarray, repeats: np.ndarray) -> np.ndarray:
    """Returns `(2, 2 * k)` anchors and signed distances to limits. Distance 0 disables a limit."""
    columns, (kind, levels, _) = SortedColumns(x), described
    centre, trimmed = columns.centre, columns.get_trimmed_range()
    bulk = columns.get_range(columns.counts // 10)
    # A minimum span, because a statistic such as an image's maximum can be nearly constant.
    min_span = np.abs(centre) / 2
    if kind in ("table", "grid"):
        min_span[:levels] = min_span[levels:] if kind == "grid" else 0
    min_span = np.where(columns.is_sparse(), np.maximum(min_span, trimmed.length.max()), min_span)
    correction = _SMALL_SAMPLE_SIZE / np.maximum(columns.counts, 1)

    def compute_span(end: np.ndarray, tenth: np.ndarray) -> np.ndarray:
        far, near = (np.maximum(np.abs(value - centre), min_span) for value in (end, tenth))
        tail = np.clip(far / np.maximum(near, NEAR_ZERO), HEADROOM, _MAX_HEADROOM)
        return np.maximum(far * tail, trimmed.length * HEADROOM / 4) * (1 + correction / HEADROOM)

    # Sizes are non-negative, so their lower limit is a fraction of the training minimum.
    is_level = np.arange(len(centre)) < levels
    is_size = ~is_level | (kind == "padded")
    smallest = trimmed.low * np.where(is_level, _PADDED_LEVEL_FACTOR, 1)
    # Deduplication merges all-zero rows into one example, so `repeats` gives their frequency.
    is_often_zero = np.float32(repeats) @ (x == 0) >= max(MIN_GROUP_SIZE, repeats.sum() / 200)
    span = np.where(is_often_zero, 0, smallest * (1 - 1 / (_SIZE_DIVISOR + correction / 4)))
    anchors = np.r_[centre, np.where(is_size, smallest, centre)]
    below = np.where(is_size, span, compute_span(trimmed.low, bulk.low))
    spans = np.r_[compute_span(trimmed.high, bulk.high), -below]
    return np.stack([anchors, np.where(np.tile(columns.counts, 2) >= 2 * MIN_GROUP_SIZE, spans, 0)])
