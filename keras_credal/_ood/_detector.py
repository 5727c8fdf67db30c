"""The detector layer, which fuses its signals' scores."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_credal._backend import Tensor
from keras_credal._ood import _fusion, _range_check
from keras_credal._ood._confidence import LogitMargin
from keras_credal._ood._distance import FeatureDistance, compute_budget
from keras_credal._ood._downsampled_input import DownsampledInputDistance
from keras_credal._ood._filter_responses import FilterResponseDistance
from keras_credal._ood._signal import (
    NEAR_ZERO,
    ConfidenceSignal,
    DetectorLayout,
    DistanceSignal,
    HeadOutputs,
    InputSummary,
    RecordLayer,
    Signal,
    replace_nan,
)
from keras_credal.layers._intervals import StateLayer, prefix_keys

SIGNAL_TYPES: list[type[Signal[Any]]] = [
    FeatureDistance,
    DownsampledInputDistance,
    FilterResponseDistance,
    LogitMargin,
]
"""In the order of their scores. Later ones take their part of the weight budget first."""


class OODDetector(StateLayer):
    """Scores how unlike the training data each row is. Unfitted, it gives no contamination.

    Attributes:
        distances: The signals that can flag a row.
        confidences: The signals that only rank rows. Their scores follow those of `distances`.
    """

    def __init__(self, layout: DetectorLayout) -> None:
        super().__init__(name="ood")
        self.layout = layout
        shapes = layout.member_inputs + layout.raw_inputs
        self.ranges = tuple(_range_check.describe_extremes(x, layout.allow_missing) for x in shapes)
        tables = [x for x in self.ranges[: len(layout.member_inputs)] if x.kind == "table"]
        budget = compute_budget(layout) - 200 - 4 * sum(x.levels for x in tables)  # Fusion, ranges.
        signals: list[Signal[Any]] = []
        for signal_type in reversed(SIGNAL_TYPES):
            if signal := signal_type.from_layout(layout, budget):
                signals.insert(0, signal)
                budget -= signal.budget_used
        self.distances = [x for x in signals if isinstance(x, DistanceSignal)]
        self.confidences = [x for x in signals if isinstance(x, ConfidenceSignal)]
        self.member_mask = None
        if layout.members > 1:  # Initially the first member's, so that its state can be copied.
            first = np.eye(layout.members)[:, np.zeros(layout.width, int)]
            self.member_mask = self.add_state("member_mask", first.shape, first)
        self.range_check: RecordLayer[_range_check.Limits] | None = None
        if shapes:
            self.range_check = RecordLayer(_range_check.make_unfitted(self.ranges), "range_check")
        unfitted = _fusion.make_unfitted(sum(signal.num_scores for signal in self.distances))
        self.fusion: RecordLayer[_fusion.Fusion] = RecordLayer(unfitted, "fusion")
        confidence_count = sum(signal.num_scores for signal in self.confidences)
        self.weighting: RecordLayer[_fusion.Weighting] = RecordLayer(
            _fusion.make_equal_weights(len(unfitted.medians), confidence_count), "weighting"
        )

    def _list_score_layers(self) -> list[StateLayer]:
        return [*self.distances, self.fusion, *self.confidences, self.weighting]

    def get_keyed_weights(self) -> dict[str, keras.Variable]:
        weights = {} if self.member_mask is None else {"member_mask": self.member_mask}
        for part in filter(None, (*self._list_score_layers(), self.range_check)):
            weights |= prefix_keys(part.name, part.get_keyed_weights())
        return weights

    def summarize_inputs(
        self, member_inputs: list[Tensor], raw_inputs: list[Tensor]
    ) -> InputSummary:
        layout = self.layout
        pairs = zip(
            member_inputs + raw_inputs, layout.member_inputs + layout.raw_inputs, strict=True
        )
        extremes = [_range_check.compute_extremes(*pair, layout.allow_missing) for pair in pairs]
        signals = [signal for signal in self.distances if not signal.reads_features]
        return InputSummary(extremes, {x.name: x.summarize_inputs(member_inputs) for x in signals})

    def compute_scores(
        self, members: Sequence[Tensor], summary: InputSummary, midpoints: Tensor
    ) -> _fusion.OODScores:
        """Scores each row. A summary applies to every step or pixel of its example.

        Args:
            members: Each member's `(batch, ..., width)` features.
            summary: From `summarize_inputs`.
            midpoints: `(members, rows, classes)` logits.
        """
        signals, deviations = self.compute_signals(members, summary, midpoints)
        if deviations is not None:
            deviations = _expand_steps(ops.max(deviations, axis=1, keepdims=True), members[0])
        states = self.fusion.get_tensors(), self.weighting.get_tensors()
        return _fusion.fuse_scores(*states, signals, deviations)

    def compute_signals(
        self, members: Sequence[Tensor], summary: InputSummary, midpoints: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the distances joined with the confidence scores, and the range deviations."""
        features = members[0]
        if self.member_mask is not None:
            features = ops.sum(ops.stack(members, axis=-2) * self.member_mask, axis=-2)
        scores: list[Tensor] = []
        for signal in self.distances:
            values = signal.compute_scores(summary.signals.get(signal.name, features))
            if features.ndim > 2 and not signal.reads_features:
                # GPU delegates can broadcast only in arithmetic.
                values = [_expand_steps(x, features) + scores[0] * NEAR_ZERO for x in values]
            scores += values
        deviations = None
        if self.range_check is not None:
            limits = self.range_check.get_tensors()
            deviations = _range_check.compute_normalized_deviations(limits, summary.extremes, ops)
            deviations = replace_nan(deviations, ops) if self.layout.allow_missing else deviations
        logits = ops.mean(midpoints, axis=0)
        if features.ndim > 2:
            logits = ops.reshape(logits, (*ops.shape(features)[:-1], logits.shape[-1]))
        for confidence in self.confidences:
            scores += confidence.compute_scores(HeadOutputs(features, logits))
        return ops.concatenate(scores, axis=-1), deviations

    def copy_from(self, other: OODDetector) -> None:
        """Copies an ensemble's first member's state. Raw inputs then have no range check."""
        pairs = zip(self._list_score_layers(), other._list_score_layers(), strict=True)
        for part, source in pairs:
            part.set_weights(source.get_weights())
        if self.range_check is not None:
            limits = _range_check.make_unfitted(self.ranges)
            sources = other.range_check.get_arrays() if other.range_check else ()
            for values, source in zip(limits, sources, strict=False):
                values[: len(source)] = source
            self.range_check.assign_record(limits)


def _expand_steps(x: Tensor, features: Tensor) -> Tensor:
    axes = (1,) * (features.ndim - 2)
    return ops.reshape(x, (-1, *axes, x.shape[1])) if axes else x
