"""Two OOD scores from the nearest prototype, a mean of five or more similar training rows.

Rows are centred, scaled, softly clipped, and whitened by the covariance of training rows around
their prototypes. For a whitened row `y` and its nearest prototype `c`:

    distance = |y - c|^2        novelty = |y - c|^2 / |y|^2

`distance` increases with any deviation from the training data. `novelty` is the fraction of `|y|^2`
that no prototype explains, and is high for rows near the mean that match no prototype.
"""

from typing import Any, NamedTuple

import numpy as np

from keras_credal._backend import Tensor
from keras_credal._ood._columns import SortedColumns
from keras_credal._ood._groups import (
    MIN_GROUP_SIZE,
    compute_group_means,
    merge_rare_classes,
    split_groups,
)
from keras_credal._ood._records import compute_squared_distances
from keras_credal._ood._signal import NEAR_ZERO, Namespace, multiply_last_axis, replace_nan
from keras_credal.ops._svd import compute_truncated_svd

SPARE = 8
"""The number of prototypes reserved for fine-tuning, each with its own basis vector."""

_CLIP = 12.0
"""The soft clipping threshold in standard deviations. It limits the influence of outliers."""

_RADIUS_DISCOUNT = 0.3
"""The fraction of a group's excess squared radius that is subtracted from distances to it."""

_TAIL_FACTOR = 4.0
"""Extrapolates a minority's distances from their median through their 80th percentile, to about
the 99th. Twenty rows cannot estimate that directly."""

UNUSED_BIAS = -1e3
"""The bias of a prototype that is never the nearest."""

BLOCK_SIZE = 1024
"""The number of rows in one block, which also suffices to estimate the column scales."""


class Size(NamedTuple):
    width: int
    rank: int
    """The dimension of the prototypes' subspace. Its complement has an isotropic variance."""
    prototypes: int

    @property
    def weights(self) -> int:
        return (self.rank + SPARE + 2) * (self.width + self.prototypes + SPARE + 1)


class Metric(NamedTuple):
    ridge: float
    """The fraction of the mean variance that is added in every direction."""
    has_one_unit: bool
    """Whether columns have a common unit, as features do, so low variance is not amplified."""
    rare_magnitudes: np.ndarray | None = None
    """From `measure_rare_values`, for the columns of a table."""
    max_overlap: float = 0.01
    """The fraction of the other rows for which a minority's prototype may be the nearest."""


class _Scaling(NamedTuple):
    origin: np.ndarray
    scale: np.ndarray


class Prototypes(NamedTuple):
    """With `u = tanh((x - origin) * scale)` and `p = u @ basis`, the whitened row is

        y = rest * u + (p * gains) @ basis.T

    and `p @ kernel + bias` is `2 y.c - |c|^2 + padding` for each prototype `c`. Squares are means
    over the width, and about 1 for a training row, which suits float16.
    """

    origin: Tensor
    scale: Tensor
    basis: Tensor
    gains: Tensor
    rest: Tensor
    padding: Tensor
    """Added to `|y|^2`, so that training rows near the origin have a low novelty."""
    kernel: Tensor
    bias: Tensor


def make_unfitted(size: Size) -> Prototypes:
    """Returns a state for which both scores are 0 for every row."""
    width, rank, count = size.width, size.rank + SPARE, size.prototypes + SPARE
    shapes = (width,), (width,), (width, rank), (rank,), (), (1,), (rank, count), (count,)
    values = 0, NEAR_ZERO, 0, NEAR_ZERO, NEAR_ZERO, 1, 0, 1
    return Prototypes(*(np.full(s, v, "float32") for s, v in zip(shapes, values, strict=True)))


def compute_distances(
    state: Prototypes, x: Tensor, xp: Namespace, allow_missing: bool = False, minimum: Tensor = 0.0
) -> list[Tensor]:
    """Returns the distance and the novelty, each `(..., 1)`, of `x` of shape `(..., width)`."""
    length, similarities = _compute_similarities(state, x, xp, allow_missing)
    distance = length - xp.max(similarities, axis=-1, keepdims=True)
    distance = xp.maximum(distance, minimum)  # An offset must not cancel another signal's score.
    return [distance, distance / length]


def _compute_similarities(
    state: Prototypes, x: Tensor, xp: Namespace, allow_missing: bool
) -> tuple[Tensor, Tensor]:
    """Returns `|y|^2` and `2 y.c - |c|^2` for each prototype, both with the padding."""
    u = scale_and_clip(state, x, xp, allow_missing)
    p = multiply_last_axis(u, state.basis, xp)
    width, rank = state.basis.shape
    if rank - SPARE < width:
        y = multiply_last_axis(p, xp.transpose(state.basis * state.gains), xp) + u * state.rest
    else:  # A full-rank basis is a rotation, which preserves the norm.
        y = p * state.gains
    mean = np.full((y.shape[-1], 1), 1 / width, "float32")
    length = multiply_last_axis(xp.square(y), mean, xp) + state.padding
    return length, multiply_last_axis(p, state.kernel, xp) + state.bias


def compute_masked_distances(
    state: Prototypes, x: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns both scores, with and without the prototypes of each row's own class.

    A prototype's class is the most frequent one among the rows that are nearest to it.
    """
    length, similarities = _compute_similarities(state, x, np, allow_missing=True)
    pairs, counts = np.unique(
        np.c_[similarities.argmax(axis=1), labels], axis=0, return_counts=True
    )
    classes = np.full(len(state.bias), -1)
    indices, values = pairs[np.argsort(counts, kind="stable")].T
    classes[indices] = values  # The last assignment, with the highest count, prevails.
    masked = np.where(classes == labels[:, None], UNUSED_BIAS, similarities)
    known, unknown = (length - x.max(axis=1, keepdims=True) for x in (similarities, masked))
    return np.hstack([known, known / length]), np.hstack([unknown, unknown / length])


def compute_residuals(state: Prototypes, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `(rows, 2)` scores, and each whitened row minus its nearest prototype."""
    u = scale_and_clip(state, x, np, allow_missing=True)
    p = u @ state.basis
    similarities = p @ state.kernel + state.bias
    nearest = similarities.argmax(axis=1)
    y = (p * state.gains) @ state.basis.T + u * state.rest
    lengths = _sum_squares(y) / x.shape[1] + state.padding
    distances = lengths - similarities[np.arange(len(x)), nearest]
    centres = state.kernel.T * (x.shape[1] / 2) / np.maximum(state.gains + state.rest, NEAR_ZERO)
    return np.c_[distances, distances / lengths], y - (centres @ state.basis.T)[nearest]


def scale_and_clip(state: Any, x: Tensor, xp: Namespace, allow_missing: bool) -> Tensor:
    centred = x - state.origin
    if allow_missing:
        centred = replace_nan(centred, xp)
    return xp.tanh(centred * state.scale)


def _fit_scaling(x: np.ndarray, metric: Metric) -> _Scaling:
    """Returns each column's mean and scale, winsorised by 2% at each end."""
    columns = SortedColumns(x)
    bulk, widest = columns.get_range(columns.counts // 50), columns.get_trimmed_range().length.max()
    inner = np.nan_to_num(np.clip(x - columns.centre, *(end - columns.centre for end in bulk)))
    inner = inner.astype("float32")
    origin = columns.centre + inner.mean(axis=0)
    deviation = np.maximum(inner.std(axis=0, dtype="float64"), bulk.length / 8)
    if metric.has_one_unit:
        # Rounding differs between runtimes, so noise on a constant column must not be amplified.
        floor = max(np.sqrt(np.mean(deviation**2)), 1e-3 * np.abs(origin).mean()) or widest / 8
        deviation = np.maximum(deviation, floor)
    else:
        is_sparse = columns.is_sparse() | (bulk.length == 0)
        deviation = np.where(
            is_sparse, max(bulk.length.max(), widest * is_sparse.all()) / 8, deviation
        )
    if (magnitudes := metric.rare_magnitudes) is not None:
        # Whitening would weight a rare value by its inverse frequency. Scaled to about the ridge,
        # it adds as much to the distance as an ordinary column does.
        variance = metric.ridge / 16 * max(np.mean(magnitudes == 0), 1 / len(magnitudes))
        deviation = np.where(magnitudes > 0, magnitudes / np.sqrt(variance), deviation)
    scale = np.where(deviation > 1e-20, 1 / np.maximum(_CLIP * deviation, 1e-20), NEAR_ZERO)
    return _Scaling(origin.astype("float32"), scale.astype("float32"))


def fit_prototypes(
    size: Size,
    x: np.ndarray,
    labels: np.ndarray,
    metric: Metric,
    minorities: np.ndarray | None = None,
) -> Prototypes:
    """Fits the whitening transform and the prototypes.

    Args:
        size: The dimensions of the state. A small sample fills only part of it.
        x: At least five distinct rows in random order, in which NaN is missing.
        labels: The class of each row.
        metric: The regularisation and the scaling of the columns.
        minorities: For each row, -1 or a label that replaces its class. A minority gets a basis
            vector, and an offset that gives its rows ordinary scores.
    """
    minorities = np.full(len(x), -1) if minorities is None else minorities
    classes = merge_rare_classes(np.where(minorities < 0, labels, minorities))
    is_minority = (compute_group_means(1.0 * (minorities >= 0), classes) > 0.5)[classes]
    is_minority &= not is_minority.all()
    ridge, has_one_unit, _, max_overlap = metric
    scaling = _fit_scaling(x[:BLOCK_SIZE], metric)
    state, u = make_unfitted(size), np.empty(x.shape, "float32")
    for start in range(0, len(x), BLOCK_SIZE):
        u[start : start + BLOCK_SIZE] = scale_and_clip(
            scaling, x[start : start + BLOCK_SIZE], np, True
        )
    total = _sum_squares(u).mean()
    if total < (1e-6 * size.width if has_one_unit else 1e-8):  # Whitening would magnify rounding.
        return state
    # With one basis vector for each row, the rows could be reconstructed from the basis.
    rank = size.rank if size.rank == size.width else min(size.rank, len(u) // MIN_GROUP_SIZE)
    basis = _fit_basis(u, rank, classes, is_minority)
    p = u @ basis
    variances = np.mean(p * p, axis=0)
    groups = split_groups(p / np.sqrt(variances + total / size.width), classes, size.prototypes)
    centres = compute_group_means(p, groups)
    scatter = p - centres[groups]
    within, rotation = np.linalg.eigh(scatter.T @ scatter / (len(p) - len(centres)))
    within, outside = np.maximum(within, 0), max(total - variances.sum(), 0)
    # The second term bounds the whitening gain, which would otherwise amplify float16 errors.
    floor = (ridge * (within.sum() + outside) + 1e-3 * total) / size.width
    whitening = (within + floor) ** -0.5
    rest = (outside / (size.width - rank) + floor) ** -0.5 if rank < size.width else 0.0

    y, centres = p @ (rotation * whitening), centres @ (rotation * whitening)
    residuals = rest**2 * np.maximum(_sum_squares(u) - _sum_squares(p), 0)
    lengths = _sum_squares(y) + residuals
    unit = lengths[~is_minority].mean()
    minimum, median = np.quantile(lengths[~is_minority] / unit, [0.01, 0.5])
    padding = max(median - 3 * minimum, 0.02)
    distances = _sum_squares(y - centres[groups]) + residuals
    offsets = _compute_offsets(distances, lengths + padding * unit, groups, classes, is_minority)
    # A ball much wider than the data, as a heavy-tailed rare class's, accepts unknown classes.
    offsets = np.minimum(offsets, 2 * unit)
    offsets = _limit_offsets(offsets, y, centres, groups, is_minority, max_overlap)
    state.basis[:, :rank] = basis @ rotation
    state.gains[:rank] = (whitening - rest) * np.sqrt(size.width / unit)
    state.kernel[:rank, : len(centres)] = (2 * centres * whitening / unit).T
    state.bias[:] = UNUSED_BIAS
    state.bias[: len(centres)] = padding + (offsets - _sum_squares(centres)) / unit
    state.padding[:], state.rest[...] = padding, rest * np.sqrt(size.width / unit)
    return state._replace(**scaling._asdict())


def _fit_basis(
    u: np.ndarray, rank: int, classes: np.ndarray, is_minority: np.ndarray
) -> np.ndarray:
    """Returns the principal axes of `u`, with each minority's mean weighted like a large class."""
    if is_minority.any() and rank < u.shape[1]:
        means = compute_group_means(u, classes)[np.unique(classes[is_minority])]
        u = np.concatenate([u, means * np.float32(np.sqrt(len(u) / len(means)))])
    return compute_truncated_svd(u, rank)[1][:, ::-1].copy()


def _compute_offsets(
    distances: np.ndarray,
    lengths: np.ndarray,
    groups: np.ndarray,
    classes: np.ndarray,
    is_minority: np.ndarray,
) -> np.ndarray:
    """Returns the offset to subtract from each prototype's distance.

    A few prototypes must cover a whole minority. Their offset reduces both scores of nearly all of
    its rows to the other rows' upper quartile.

    Args:
        distances: Each row's squared distance to its group's mean.
        lengths: Each row's denominator of the novelty.
        groups: Each row's prototype.
        classes: Each row's class or minority.
        is_minority: Whether each row is in a minority.
    """
    sizes = np.bincount(groups)
    radii = np.bincount(groups, distances) / (sizes - 1)
    median = np.median(radii)
    offsets = _RADIUS_DISCOUNT * np.minimum(radii - median, median)
    held_out = distances * (sizes / (sizes - 1))[groups] ** 2  # Leave-one-out correction.
    scores = np.c_[held_out, held_out / lengths]
    distance, novelty = np.quantile(scores[~is_minority], 0.75, axis=0)
    excess = held_out - np.minimum(distance, novelty * lengths)
    for label in np.unique(classes[is_minority]):
        is_member = classes == label
        middle, high = np.quantile(excess[is_member], [0.5, 0.8])
        required = middle + _TAIL_FACTOR * (high - middle)
        selected = np.unique(groups[is_member])
        offsets[selected] = np.maximum(offsets[selected], required)
    return offsets


def _limit_offsets(
    offsets: np.ndarray,
    y: np.ndarray,
    centres: np.ndarray,
    groups: np.ndarray,
    is_minority: np.ndarray,
    max_overlap: float,
) -> np.ndarray:
    """Stops a minority's prototype from being the nearest for over `max_overlap` of other rows."""
    if not len(selected := np.unique(groups[is_minority])):
        return offsets
    y, groups = y[~is_minority][:BLOCK_SIZE], groups[~is_minority][:BLOCK_SIZE]
    own = _sum_squares(y - centres[groups]) - offsets[groups]
    margins = compute_squared_distances(centres[selected], y) - own
    limits = np.full(len(offsets), np.inf)
    limits[selected] = np.maximum(np.quantile(margins, max_overlap, axis=1), 0)
    return np.minimum(offsets, limits)


def _sum_squares(x: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", x, x)
