"""The CreNet loss, for all members of an ensemble at once."""

from collections.abc import Sequence
from fractions import Fraction
from numbers import Real

import numpy as np
from keras import ops

from keras_credal._backend import Tensor, gather_columns
from keras_credal._backend._distribute import gather_replicas, sum_replicas
from keras_credal.ops._softmax import compute_label_log_odds, compute_log_odds


def compute_credal_loss(
    negative_log_bounds: tuple[Tensor, Tensor],
    targets: Tensor,
    weights: Tensor,
    deltas: Sequence[float],
    renormalize: Sequence[bool],
) -> tuple[Tensor, Tensor]:
    """Returns the upper and the lower term of each member's loss, each of shape `(members,)`.

    Args:
        negative_log_bounds: `-log(lower)` and `-log(upper)`, each `(members, rows, classes)`,
            or `(members, rows, 1)` for the labelled class alone.
        targets: One-hot or soft labels, `(rows, classes)` or `(members, rows, classes)`.
        weights: Sample weights, `(rows,)`.
        deltas: For each member, the fraction of the rows in its lower term.
        renormalize: For each member, whether each bound is first scaled to sum to 1.

    References:
        Wang et al., "Credal Deep Ensembles for Uncertainty Quantification", NeurIPS 2024,
        Algorithm 1.
    """
    negative_log_lower, negative_log_upper = negative_log_bounds
    # 1. Compute each row's cross-entropy of the upper and of the lower probabilities.
    upper_losses = _compute_crossentropy(negative_log_upper, targets, renormalize)
    lower_losses = _compute_crossentropy(negative_log_lower, targets, renormalize)
    # 2. The optimistic term is the mean upper cross-entropy of the whole batch.
    upper_term = compute_top_k_mean(upper_losses, weights, [1.0])
    # 3. The distributionally robust term sorts the rows by their lower cross-entropy, and takes
    #    the mean of the largest floor(delta * n).
    lower_term = compute_top_k_mean(lower_losses, weights, deltas)
    return upper_term, lower_term


def compute_negative_log_bounds(
    midpoints: Tensor, half_widths: Tensor, one_hot_labels: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns `-log` of Interval SoftMax's lower and upper bounds, without underflow.

    With `one_hot_labels`, only the labelled class is computed, in a last axis of size 1.
    """
    if one_hot_labels is None:
        log_odds = compute_log_odds(midpoints)
    else:
        log_odds = compute_label_log_odds(midpoints, one_hot_labels)
        half_widths = ops.sum(half_widths * one_hot_labels, axis=-1, keepdims=True)
    return ops.softplus(half_widths - log_odds), ops.softplus(-half_widths - log_odds)


def _compute_crossentropy(values: Tensor, targets: Tensor, renormalize: Sequence[bool]) -> Tensor:
    if any(renormalize):
        flags = np.array(renormalize, "float32")[:, None, None]
        values = values + ops.logsumexp(-values, axis=-1, keepdims=True) * flags
    if values.shape[-1] == 1:
        targets = ops.sum(targets, axis=-1, keepdims=True)
    return ops.sum(values * targets, axis=-1)


def smooth_labels(targets: Tensor, label_smoothing: Sequence[float]) -> Tensor:
    """Mixes `(rows, classes)` labels with the uniform distribution, by one weight for each member.

    Returns `(members, rows, classes)`, or `targets` itself if every weight is 0.
    """
    if not any(label_smoothing):
        return targets
    weights = np.array(label_smoothing, "float32")[:, None, None]
    # The mean is `1 / classes`, or 0 for an invalid label, whose row must stay zero.
    return targets * (1 - weights) + ops.mean(targets, axis=-1, keepdims=True) * weights


def compute_top_k_mean(losses: Tensor, weights: Tensor, deltas: Sequence[float]) -> Tensor:
    """Returns each member's mean over its `k = max(1, floor(delta * n))` largest losses.

    `n` counts the rows of non-zero weight. Rows are ranked before they are weighted, and rows tied
    at rank `k` share it. The ranking spans all replicas, and each returns its part of the mean.

    Args:
        losses: Non-negative, shape `(members, rows)`.
        weights: Non-negative, shape `(rows,)`.
        deltas: One fraction for each member.
    """
    row_count = count_weighted_rows(weights)
    if min(deltas) == 1:
        return ops.sum(losses * weights, axis=-1) / ops.maximum(row_count, 1)
    k = ops.maximum(_compute_k(ops.cast(row_count, "int32"), deltas), 1)
    local_losses = ops.where(weights > 0, ops.stop_gradient(losses), -1.0)
    sorted_losses = ops.sort(gather_replicas(local_losses, axis=1), axis=1)
    cutoff = gather_columns(sorted_losses, ops.shape(sorted_losses)[1] - k)
    k = ops.cast(k, losses.dtype)
    is_above, is_tied = (
        ops.cast(x, k.dtype) for x in (local_losses > cutoff, local_losses == cutoff)
    )
    num_above, num_tied = (sum_replicas(ops.sum(x, 1, keepdims=True)) for x in (is_above, is_tied))
    selection = is_above + is_tied * ((k - num_above) / num_tied)
    return ops.sum(losses * (selection * weights), axis=-1) / k[:, 0]


def _compute_k(row_count: Tensor, deltas: Sequence[float]) -> Tensor:
    """`floor(delta * row_count)` in integers, since `0.7 * 90` is below 63 in floating point."""
    values, indices = np.unique_inverse(np.asarray(deltas))
    ratios = [Fraction(delta).limit_denominator(40_000).as_integer_ratio() for delta in values]
    numerator, denominator = np.array(ratios, "int32")[indices].T[..., None]
    return row_count // denominator * numerator + row_count % denominator * numerator // denominator


def count_weighted_rows(weights: Tensor) -> Tensor:
    """Counts the rows of non-zero weight, over all replicas."""
    return sum_replicas(ops.sum(ops.sign(weights)))


def validate_delta(delta: float) -> float:
    if not isinstance(delta, Real) or not 0 < float(delta) <= 1:
        raise ValueError(
            "`delta`, the fraction of each batch in the lower term of the loss, must be in (0, 1]. "
            f"Received: {delta!r}. The usual value is 0.5."
        )
    return float(delta)


def validate_label_smoothing(label_smoothing: float) -> float:
    if not isinstance(label_smoothing, Real) or not 0 <= float(label_smoothing) < 1:
        raise ValueError(
            "`label_smoothing`, the weight of the uniform distribution in each label, must be in "
            f"[0, 1). Received: {label_smoothing!r}. Pass 0 to disable it; 0.1 is a common value."
        )
    return float(label_smoothing)
