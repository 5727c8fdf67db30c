"""The minimum entropy of a credal set.

Entropy is concave, so its minimum is at a vertex: some classes are *saturated* at their upper
bounds, at most one takes the remaining mass, and the rest are at their lower bounds.

With many classes, most are saturated greedily, in ascending order of the slope of `-p * log(p)`
between their bounds. That errs mainly near the *pivot*, the class at which the mass is exhausted,
so the classes nearest to the pivot are searched exhaustively.
"""

import operator
from functools import reduce
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_credal._backend import (
    ExportTarget,
    Tensor,
    compute_argmax,
    gather_columns,
    run_while_loop,
)
from keras_credal.ops._numerics import (
    FLOAT16_MIN_NORMAL,
    FLOAT16_SCALE,
    bisect_grid,
    compute_entropy_terms,
    make_subset_table,
    sum_subsets,
)

MAX_EXACT_CLASSES = 10
_MAX_GROUP_CLASSES = 7  # More form two groups, which keeps tables and the tensor arena small.
_MAX_UNDECIDED_CLASSES = 5  # Pruning leaves at most this many on nearly all rows of trained models.
_MAX_UNPRUNED_ROWS = 4  # Pruning trades arithmetic for more ops, which pays only on more rows.
_MAX_SEARCH_CHUNKS = 256  # For the exhaustive search of the rows that pruning does not solve.
_MIN_CHUNK_ROWS = 16
_OPTIMALITY_GAP = 2e-5  # In nats. Above `MAX_EXACT_CLASSES`, a smaller gap skips that search.
_SLOPE_BITS = 11  # Slopes are quantised to the integers that float16 represents exactly.
_SLOPE_RANGE = 16.0  # Slopes start at -1, and exceed this range only for probabilities below 1e-7.


class _Problem(NamedTuple):
    """Classes with `(rows, classes)` bounds, whose probabilities must sum to `mass`."""

    lower: Tensor
    upper: Tensor
    mass: Tensor  # `(rows, 1)`, or a float.


def compute_lower_entropy(lower: Tensor, upper: Tensor, target: ExportTarget) -> Tensor:
    """Returns the minimum entropy of each row of reachable `(rows, classes)` bounds."""
    row_count, num_classes = lower.shape
    is_small_batch = row_count is not None and row_count <= _MAX_UNPRUNED_ROWS

    def solve_problem(problem: _Problem) -> Tensor:
        if (
            target is ExportTarget.EDGE
            or is_small_batch
            or num_classes <= _MAX_UNDECIDED_CLASSES + 1
        ):
            return _search_vertices(problem, target)
        return ops.relu(_prune_and_search(problem, is_reduced=num_classes > MAX_EXACT_CLASSES))

    if num_classes <= MAX_EXACT_CLASSES:
        return solve_problem(_Problem(lower, upper, 1.0))
    fixed_entropy, problem = _reduce_to_pivot(lower, upper, target)
    return ops.relu(fixed_entropy + solve_problem(problem))


def _search_vertices(problem: _Problem, target: ExportTarget = ExportTarget.NONE) -> Tensor:
    """Returns the `(rows,)` minimum entropy over all subsets of saturated classes.

    The remainder goes to the class with the largest lower bound that is wide enough for it.
    Infeasible subsets are penalised by more than any repair would cost. Rejecting them instead
    could reject the optimum through rounding.
    """
    lower, upper, mass = problem
    num_classes = lower.shape[-1]
    dtype = keras.backend.standardize_dtype(lower.dtype)
    groups = np.array_split(np.arange(num_classes), 1 if num_classes <= _MAX_GROUP_CLASSES else 2)
    # The subsets form a grid with one axis per group, after the row and class axes.
    shapes = [[2 ** len(group) if other is group else 1 for other in groups] for group in groups]
    unit_shape = [1] * len(groups)

    def sum_over_grid(x: Tensor) -> Tensor:
        sums = [sum_subsets(x, _make_vertex_table(group, num_classes), target) for group in groups]
        parts = (ops.reshape(y, (-1, 1, *shape)) for y, shape in zip(sums, shapes, strict=True))
        return reduce(operator.add, parts)

    def split_groups(x: Tensor) -> list[Tensor]:
        x = ops.reshape(x, (-1, num_classes, *unit_shape))
        return [x] if len(groups) == 1 else [x[:, group[0] : group[-1] + 1] for group in groups]

    bounds = ops.concatenate([lower, upper], axis=-1)
    mass = mass if isinstance(mass, float) else ops.reshape(mass, (-1, 1, *unit_shape))
    assigned_mass = sum_over_grid(bounds)
    remainder = ops.relu(mass - assigned_mass)
    overflow = ops.relu(assigned_mass - mass)
    starts = []
    group_bounds = zip(split_groups(lower), split_groups(upper - lower), shapes, strict=True)
    for start, width, shape in group_bounds:
        is_saturated = make_subset_table(start.shape[1]).astype(dtype).reshape(1, -1, *shape)
        # At most -1 for a class that is saturated or narrower than the remainder, else 0.
        penalty = ops.stop_gradient(ops.floor(width - is_saturated - remainder))
        starts.append(ops.max(start + penalty, axis=1, keepdims=True))
    # If no class is eligible, the remainder spans negative values, where entropy terms are steep.
    end = ops.relu(reduce(ops.maximum, starts) + remainder)
    terms = compute_entropy_terms(ops.concatenate([end - remainder, end], axis=1))
    signs = np.array([1, -1], dtype).reshape(1, 2, *unit_shape)
    decrease = ops.sum(terms * signs, axis=1, keepdims=True)
    # The subtraction is last, because LiteRT's GPU delegate miscomputes the minimum of a sum.
    entropies = ops.relu(sum_over_grid(compute_entropy_terms(bounds)) + overflow - decrease)
    return ops.min(entropies, axis=tuple(range(1, entropies.ndim)))


def _make_vertex_table(group: np.ndarray, num_classes: int) -> np.ndarray:
    """For each saturated subset of `group`, selects the active entries of `[*lower, *upper]`."""
    is_saturated = make_subset_table(len(group))
    table = np.zeros((2 * num_classes, is_saturated.shape[1]))
    table[group] = 1 - is_saturated
    table[num_classes + group] = is_saturated
    return table


def _prune_and_search(problem: _Problem, is_reduced: bool) -> Tensor:
    """A faster `_search_vertices`. `is_reduced` if `problem` comes from `_reduce_to_pivot`."""
    lower, upper, mass = problem
    is_undecided, is_saturated = _prune_by_dominance(problem)
    if is_reduced:  # Undecided classes other than the nearest to the pivot are assigned greedily.
        dual_bound, precedes_pivot = _compute_dual_bound(problem)
        is_distant = ops.cumsum(is_undecided, axis=-1) > _MAX_UNDECIDED_CLASSES
        is_saturated += is_undecided * ops.cast(is_distant, lower.dtype) * precedes_pivot
    base = lower + is_saturated * (upper - lower)
    # If fewer classes are undecided, decided ones pad the selection with intervals of zero width.
    indices = ops.top_k(is_undecided, _MAX_UNDECIDED_CLASSES)[1]
    sub_lower = gather_columns(base, indices)
    sub_upper = gather_columns(base + is_undecided * (upper - lower), indices)
    signs = np.repeat(np.array([1, -1], "float32"), [lower.shape[-1], _MAX_UNDECIDED_CLASSES])
    terms = ops.concatenate([base, sub_lower], axis=-1)
    sub_mass = mass - ops.sum(terms * signs, axis=-1, keepdims=True)
    entropy = ops.sum(compute_entropy_terms(terms) * signs, axis=-1)
    entropy += _search_vertices(_Problem(sub_lower, sub_upper, sub_mass))
    pending = ops.sum(is_undecided, axis=-1) > _MAX_UNDECIDED_CLASSES
    if is_reduced:
        pending &= entropy > dual_bound + _OPTIMALITY_GAP
    pending = ops.cast(pending, entropy.dtype)
    shape = ops.shape(pending)
    minimum, maximum = (min, max) if isinstance(shape[0], int) else (ops.minimum, ops.maximum)
    chunk_size = maximum(shape[0] // _MAX_SEARCH_CHUNKS + 1, minimum(shape[0], _MIN_CHUNK_ROWS))

    def search_chunk(entropy: Tensor, pending: Tensor) -> tuple[Tensor, Tensor]:
        mask, rows = ops.top_k(pending, chunk_size)
        chunk = _Problem._make(x if isinstance(x, float) else ops.take(x, rows, 0) for x in problem)
        minima = ops.scatter(rows[:, None], _search_vertices(chunk) * mask, shape)
        return entropy + minima, pending - ops.scatter(rows[:, None], mask, shape)

    state = entropy * (1 - pending), pending
    return run_while_loop(lambda _, x: ops.sum(x) > 0, search_chunk, state, _MAX_SEARCH_CHUNKS)[0]


def _compute_dual_bound(problem: _Problem) -> tuple[Tensor, Tensor]:
    """Returns a Lagrangian lower bound on the entropy, and a mask of the classes before the pivot.

    Any multiplier decouples the classes. The slope of the pivot, in column 0, is nearly optimal.
    """
    lower, upper, mass = map(ops.stop_gradient, problem)
    widths = upper - lower
    lower_terms = compute_entropy_terms(lower)
    gains = compute_entropy_terms(upper) - lower_terms
    slope = ops.clip(gains[:, :1] / (widths[:, :1] + 1e-12), -1.0, 20.0)  # The range of slopes.
    decreases = ops.relu(slope * widths - gains)
    bound = ops.sum(lower_terms - decreases - slope * lower, axis=-1) + (slope * mass)[:, 0]
    return bound, ops.sign(decreases)


def _prune_by_dominance(problem: _Problem) -> tuple[Tensor, Tensor]:
    """Returns masks of the undecided and the saturated classes. The rest are at their lower bounds.

    Moving mass to a class whose bounds are both higher never increases entropy. So a class gets no
    free mass if those that dominate it can absorb it all, and is saturated if those that it does
    not dominate, itself included, cannot absorb more than that.
    """
    free_mass = problem.mass - ops.sum(problem.lower, axis=-1, keepdims=True)
    lower, upper, free_mass = (
        ops.transpose(ops.stop_gradient(x)) for x in (*problem[:2], free_mass)
    )
    widths = upper - lower
    # If this underflows in float16, tied classes only stay undecided.
    tie_breaker = 1e-30 * np.triu(np.ones((lower.shape[0],) * 2, "float32"), 1)[..., None]
    lower_gaps, upper_gaps = (ops.expand_dims(x, 1) - x for x in (lower, upper))
    # At least 1 where one class dominates another, else 0. Arithmetic ops fuse with the sums.
    dominates = ops.relu(ops.floor(lower_gaps) + ops.ceil(upper_gaps + tie_breaker))
    dominating_width = ops.sum(ops.minimum(dominates, ops.expand_dims(widths, 1)), axis=0)
    dominated_width = ops.sum(ops.minimum(dominates, widths), axis=1)
    is_saturated = ops.cast(ops.sum(widths, axis=0) - dominated_width <= free_mass, lower.dtype)
    is_undecided = ops.cast(dominating_width < free_mass, lower.dtype) * (1 - is_saturated)
    return ops.transpose(is_undecided), ops.transpose(is_saturated)


def _reduce_to_pivot(lower: Tensor, upper: Tensor, target: ExportTarget) -> tuple[Tensor, _Problem]:
    """Returns the entropy of the greedily assigned classes, and the problem for the others."""
    widths = upper - lower
    lower_terms = compute_entropy_terms(lower)
    gains = compute_entropy_terms(upper) - lower_terms
    free_mass = ops.relu(1 - ops.sum(lower, axis=-1, keepdims=True))
    offsets = ops.stop_gradient(_compute_pivot_offsets(gains, widths, free_mass, target))
    is_saturated = ops.cast(offsets < 0, offsets.dtype)
    added_mass = is_saturated * widths
    lower, upper, greedy = _gather_nearest(offsets, (lower, upper, lower + added_mass), target)
    mass = free_mass - ops.sum(added_mass, axis=-1, keepdims=True)
    mass += ops.sum(greedy, axis=-1, keepdims=True)
    # Rounding errors in sums over many classes must not make the problem infeasible.
    mass = ops.minimum(mass, ops.sum(upper, axis=-1, keepdims=True))
    entropy = ops.sum(lower_terms + is_saturated * gains, axis=-1)
    return entropy - ops.sum(compute_entropy_terms(greedy), axis=-1), _Problem(lower, upper, mass)


def _compute_pivot_offsets(
    gains: Tensor, widths: Tensor, mass: Tensor, target: ExportTarget
) -> Tensor:
    """Returns each class's rank in the greedy order, relative to the pivot for the free `mass`."""
    num_classes = widths.shape[-1]
    rank_count = 2**_SLOPE_BITS
    dtype = keras.backend.standardize_dtype(widths.dtype)
    gains, widths, mass = (ops.reshape(x, (-1, 1, x.shape[-1])) for x in (gains, widths, mass))

    def sum_widths_before(rank: Tensor, ranks: Tensor) -> Tensor:
        # Ranks are integers and widths are at most 1, so the minimum acts as a mask.
        return ops.sum(ops.minimum(widths, ops.relu(rank - ranks)), axis=-1, keepdims=True)

    def find_pivot(ranks: Tensor, bits: int) -> Tensor:
        return bisect_grid(lambda x: sum_widths_before(x, ranks) < mass, 0, 1, bits, widths, target)

    # The epsilons give a class of zero width, which cannot affect the result, the last rank.
    slopes = gains * FLOAT16_SCALE + _SLOPE_RANGE * FLOAT16_MIN_NORMAL
    slopes /= widths * FLOAT16_SCALE + FLOAT16_MIN_NORMAL
    ranks = ops.relu(slopes + 1) * (rank_count / _SLOPE_RANGE)
    ranks = ops.floor(ops.minimum(ranks, rank_count - 1.0))
    ranks -= find_pivot(ranks, _SLOPE_BITS)
    # Ties with the pivot's rank are broken by class index, in buckets of up to four classes.
    bucket_bits = ((num_classes - 1) // 4).bit_length()
    bucket_count = 2**bucket_bits
    buckets = (np.arange(num_classes) * bucket_count // num_classes).astype(dtype)
    if target is ExportTarget.EDGE:  # LiteRT's GPU delegate miscomputes `cumsum`.
        tie_ranks = ops.clip(ranks + 1, 0.0, 2.0) * bucket_count + (buckets - bucket_count)
        pivot_bucket = find_pivot(tie_ranks, bucket_bits)
    else:
        remaining_mass = mass - sum_widths_before(0, ranks)
        is_before = ops.cumsum(widths * ops.cast(ranks == 0, dtype), axis=-1) < remaining_mass
        pivot_index = ops.sum(ops.cast(is_before, "int32"), axis=-1, keepdims=True)
        pivot_bucket = gather_columns(buckets, ops.minimum(pivot_index, num_classes - 1))
    return ops.reshape(ranks + (buckets - pivot_bucket) / bucket_count, (-1, num_classes))


def _gather_nearest(
    offsets: Tensor, tensors: tuple[Tensor, ...], target: ExportTarget
) -> list[Tensor]:
    """Gathers from each tensor the `MAX_EXACT_CLASSES` columns of smallest absolute offset."""
    proximity = 1 / (1 + ops.abs(offsets))
    if target is not ExportTarget.EDGE:
        indices = ops.top_k(proximity, MAX_EXACT_CLASSES)[1]
        return [gather_columns(x, indices) for x in tensors]
    # Mobile GPU delegates reject `top_k` with a dynamic batch size, so this builds one-hot masks.
    # Up to 61,440 of these class IDs are distinct in float16, against 2,048 integers.
    num_classes = offsets.shape[-1]
    index, sign = np.divmod(np.arange(num_classes), 2)
    magnitudes = (1 + index % 1024 / 1024) * 2.0 ** (index // 1024) * FLOAT16_MIN_NORMAL
    class_ids = np.where(sign, -magnitudes, magnitudes).astype("float32")
    masks = []
    for _ in range(MAX_EXACT_CLASSES):
        nearest_id = ops.reshape(gather_columns(class_ids, compute_argmax(proximity)), (-1, 1))
        masks.append(ops.cast(nearest_id == class_ids, offsets.dtype))
        proximity -= masks[-1]
    one_hot = ops.reshape(ops.concatenate(masks, axis=-1), (-1, MAX_EXACT_CLASSES, num_classes))
    return [ops.sum(one_hot * ops.reshape(x, (-1, 1, num_classes)), axis=-1) for x in tensors]
