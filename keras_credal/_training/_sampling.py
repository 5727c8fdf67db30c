"""Runs a sample of the training data through the network, in inference mode."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from keras_credal._backend import Tensor, Tree
from keras_credal._data._batches import (
    concatenate_batches,
    count_rows,
    get_inference_batch_size,
    iterate_batches,
    take_rows,
)
from keras_credal._data._hashing import hash_rows
from keras_credal._data._overlap import RowHashes
from keras_credal._data._sample import Examples, StratifiedReservoir, select_lowest_keys
from keras_credal._heads import HeadSample
from keras_credal._inference._feature_extractor import BackboneOutputs, PrecomputedInputs
from keras_credal._inference._function_cache import InferenceFunctionCache
from keras_credal._inference._prediction_layer import MAX_FINITE_TOTAL, PredictionLayer
from keras_credal._ood import SAMPLE_SIZE, DetectorSample, get_min_rows_per_class
from keras_credal._ood._sensitivity import select_unusual_rows
from keras_credal._ood._shingles import hash_shingles
from keras_credal._tasks import Task

_MAX_ROWS = max(2**14, SAMPLE_SIZE)
"""The limit on steps or pixels."""


_MAX_HEAD_ROWS, _MIN_HEAD_ROWS = 2**15, 256
_MAX_HEAD_LOGITS = 2**21
_MAX_HEAD_OPERATIONS = 2**32
"""Rows times weights. Only a small network runs more rows for its heads than for the detector."""


class SampledFeatures(NamedTuple):
    """One row for each valid example, step or pixel of a sample."""

    features: dict[int, np.ndarray]
    """Keyed by their index in `BackboneOutputs.features`."""
    detector_sample: DetectorSample
    head_sample: HeadSample | None


class TrainingReservoir(StratifiedReservoir):
    """Also records the hashes of the first pass, with which `calibrate` detects training rows."""

    def __init__(self, stratum_count: int, min_stratum_size: int, uniform_size: int = 0) -> None:
        super().__init__(
            stratum_count, SAMPLE_SIZE, min_stratum_size, select_unusual_rows, uniform_size
        )
        self.row_hashes = RowHashes()

    def add_batch(
        self, x: Tree, strata: np.ndarray, weights: np.ndarray, targets: np.ndarray | None = None
    ) -> None:
        previous_size = self.pass_size
        super().add_batch(x, strata, weights, targets)
        if self.pass_size > previous_size:
            indices = np.flatnonzero(weights.reshape(len(strata), -1).any(axis=1))
            self.row_hashes.add_examples(
                x.inputs if isinstance(x, PrecomputedInputs) else x, indices
            )


def _count_head_rows(task: Task) -> int:
    return int(np.clip(_MAX_HEAD_LOGITS // task.num_classes, _MIN_HEAD_ROWS, _MAX_HEAD_ROWS))


def make_reservoir(layer: PredictionLayer) -> TrainingReservoir:
    task = layer.task
    uniform_size = 0
    if layer.heads.fitted_feature_indices:
        weight_count = sum(math.prod(x.shape) for x in layer.checksum.list_weights())
        uniform_size = min(_count_head_rows(task), _MAX_HEAD_OPERATIONS // (weight_count + 1))
    quota = get_min_rows_per_class(task.num_classes)
    return TrainingReservoir(task.num_classes, quota, uniform_size)


def sample_data(
    x: Tree, y: ArrayLike | None, specs: Tree, layer: PredictionLayer, label_rank: int
) -> tuple[TrainingReservoir, bool]:
    """Returns a sample of arrays or a finite dataset, and whether they have labels."""
    task = layer.task
    labelled = make_reservoir(layer)
    # Without labels there is one stratum, which gets the quota of all classes.
    quota = get_min_rows_per_class(task.num_classes) * task.num_classes
    unlabelled = TrainingReservoir(1, quota)
    for inputs, labels, weights in iterate_batches(x, y, specs, whole=True):
        if labels is None:
            ones = np.ones(count_rows(inputs), "int32")
            unlabelled.add_batch(inputs, 0 * ones, ones)
        else:
            targets, weights = task.encode_targets(labels, label_rank, weights)
            labelled.add_batch(inputs, task.get_strata(targets), weights, targets)
    return (unlabelled, False) if unlabelled.pass_size else (labelled, True)


def extract_features(
    layer: PredictionLayer,
    cache: InferenceFunctionCache,
    reservoir: StratifiedReservoir,
    has_labels: bool,
    verbose: int,
    fits_heads: bool,
) -> SampledFeatures | None:
    """Returns `None` if no row is valid. Without labels, the largest logit gives the stratum."""

    def summarize_batch(inputs: BackboneOutputs, mask: Tensor) -> Tree:
        features = inputs.flatten_features()
        totals = sum(ops.sum(ops.abs(part), axis=-1) for part in features)
        is_valid = ops.cast(totals < MAX_FINITE_TOTAL, "float32")
        is_valid = is_valid if layer.allow_missing else inputs.mask_non_finite(is_valid[:, None])
        summary: Tree = ()
        strata: Tensor = None
        if layer.detector is not None:
            summary = layer.detector.summarize_inputs(inputs.member_inputs, inputs.raw_inputs)
        if not has_labels:
            logits = layer.heads.compute_logits(features).midpoints
            strata = ops.argmax(ops.sum(logits, axis=0), axis=-1)
        return dict(enumerate(features)), summary, strata, is_valid, mask

    def run_groups(groups: list[Examples]) -> Iterator[tuple[Examples, Tree, Tree, Tree, Tree]]:
        """Also yields the features, the summary, the predicted strata and the valid positions."""
        for group in groups:
            batch_size = get_inference_batch_size(group.x, cache.feature_extractor.inputs)
            for start in range(0, len(group.keys), batch_size):
                batch = take_rows(group, slice(start, start + batch_size))
                *results, is_valid, mask = cache.run_batch(key, summarize_batch, batch.x)
                weights = _broadcast_to_rows(batch.weights, mask)
                is_used = (mask.ravel() * weights * is_valid > 0).reshape(mask.shape)
                yield batch, results[0], results[1], results[2], is_used
                progress_bar.add(len(batch.keys))

    key = ("adapt", has_labels)
    groups = list(reservoir.iterate_groups())
    if not (sample_size := sum(len(group.keys) for group in groups)):
        return None
    head_groups: list[Examples] = []
    head_rows = None
    if fits_heads and layer.heads.fitted_feature_indices:
        head_groups, max_key = reservoir.list_uniform_groups(groups)
        head_rows = _HeadRows(groups + head_groups, max_key, _count_head_rows(layer.task))
    if layer.detector is not None:
        groups += reservoir.list_unusual_groups(groups)
    total_size = sum(len(group.keys) for group in groups + head_groups)
    progress_bar = keras.utils.Progbar(total_size, verbose=verbose, unit_name="row")
    batches, summaries, hashes = [], [], []
    example_count = 0
    for batch, features, summary, predicted, is_used in run_groups(groups):
        inputs = batch.x.inputs if isinstance(batch.x, PrecomputedInputs) else batch.x
        hashes.append(hash_rows(inputs))
        indices = example_count + np.arange(len(batch.keys))
        columns = [_broadcast_to_rows(v, is_used) for v in (indices, batch.strata, hashes[-1])]
        columns[1] = columns[1] if has_labels else predicted
        batches.append(take_rows((features, *columns), is_used.ravel()))
        summaries.append((summary, hash_shingles(inputs)))
        if head_rows and example_count < sample_size:
            head_rows.add_batch(batch, features, is_used)
        example_count += len(batch.keys)
    if not (row_count := sum(np.sum(batch[1] < sample_size) for batch in batches)):
        return None
    head_sample = None
    if head_rows:
        for batch, features, _, _, is_used in run_groups(head_groups):
            head_rows.add_batch(batch, features, is_used)
        training_size = reservoir.estimate_example_count(np.hstack(hashes)[:sample_size])
        head_sample = head_rows.make_sample(
            row_count / sample_size * training_size,
            max(reservoir.example_count / training_size, 1),
            has_labels,
        )
    rows = concatenate_batches(batches)
    batches.clear()
    keys = np.random.default_rng(0).random(len(rows[1]))
    min_stratum_size = get_min_rows_per_class(layer.task.num_classes)
    mask = select_lowest_keys(keys, rows[2], _MAX_ROWS, min_stratum_size)
    features, indices, strata, row_hashes = rows if mask.all() else take_rows(rows, mask)
    is_representative = indices < sample_size
    used_examples, indices = np.unique(indices, return_inverse=True)
    summary, shingles = take_rows(concatenate_batches(summaries), used_examples)
    sample = DetectorSample(summary, indices, strata, row_hashes, is_representative, shingles)
    return SampledFeatures(features, sample, head_sample)


class _HeadRows:
    """Collects a uniform sample of up to `max_count` rows from the examples up to `max_key`."""

    def __init__(self, groups: list[Examples], max_key: float, max_count: int) -> None:
        self._max_key = max_key
        self._max_count = max_count
        row_count = sum(np.count_nonzero(x.weights[x.keys <= max_key]) for x in groups)
        # Padding also counts as rows here, so the rate allows for more than are needed.
        self._rate = 4 * max_count / row_count
        self._rng = np.random.default_rng(0)
        self._parts: list[Tree] = []

    def add_batch(self, batch: Examples, features: Tree, is_used: np.ndarray) -> None:
        keys = self._rng.random(is_used.size)
        is_uniform = _broadcast_to_rows(batch.keys <= self._max_key, is_used)
        is_selected = is_used.ravel() & is_uniform
        if self._parts or np.any(is_selected & (keys < self._rate)):  # Keeps at least one row.
            is_selected &= keys < self._rate
        if not is_selected.any():
            return
        targets = batch.targets
        if targets.ndim < is_used.ndim:  # There are no labels.
            targets = np.zeros(is_used.shape, "int32")
        targets = targets.reshape(-1, *targets.shape[is_used.ndim :])
        weights = _broadcast_to_rows(batch.weights, is_used)
        self._parts.append(take_rows((features, targets, weights, keys), is_selected))

    def make_sample(
        self, population_size: float, pass_count: float, has_labels: bool
    ) -> HeadSample | None:
        """`pass_count` is the mean number of times that the stream has held each row."""
        if not self._parts:
            return None
        *rows, keys = concatenate_batches(self._parts)
        self._parts.clear()
        features, targets, weights = take_rows(tuple(rows), np.argsort(keys)[: self._max_count])
        multiplicity = 1 + min(
            len(weights) / population_size * (1 - 1 / pass_count), pass_count - 1
        )
        return HeadSample(
            features,
            targets if has_labels else None,
            weights,
            float(population_size),
            float(multiplicity),
        )


def _broadcast_to_rows(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Expands one value for each example, or for each position, to one for each row."""
    values = values.reshape(values.shape + (1,) * (mask.ndim - values.ndim))
    return np.broadcast_to(values, mask.shape).ravel()
