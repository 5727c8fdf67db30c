"""Heads map the members' features to logit intervals. A new kind of member is one subclass."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import NamedTuple, Self

import numpy as np
from keras import ops

from keras_credal._backend import ExportTarget, Tensor
from keras_credal._tasks import Logits, LossOptions, Task
from keras_credal.layers import IntervalDense
from keras_credal.layers._intervals import StateLayer


class HeadSample(NamedTuple):
    """A uniform sample of the training rows, in random order."""

    features: Mapping[int, np.ndarray]
    """Keyed by their index in `BackboneOutputs.features`."""
    targets: np.ndarray | None
    weights: np.ndarray
    population_size: float
    """The number of training rows that the sample represents."""
    multiplicity: float = 1.0
    """The mean number of copies of a row in the sample, from several passes over a stream."""
    is_extension: bool = False
    """Whether the network was also trained on data that the sample does not represent."""

    def with_earlier_rows(self, row_count: float) -> HeadSample:
        """Counts an extension's earlier training rows, which may include those of the sample."""
        earlier = row_count if self.is_extension else 0
        return self._replace(population_size=max(self.population_size, earlier))


class Heads(StateLayer):
    """The heads of all members, computed together.

    Attributes:
        needs_adapt: Whether the model's outputs are invalid after training, until `adapt` runs.
        loss_names: The names of the loss terms in the logs, if there are several.
        fitted_feature_indices: The indices of the features that `fit_correction` reads.
        trained_layers: The layers whose weights come from training, as opposed to `adapt`.
        has_point_estimate: Whether `probabilities` come from the midpoints, not from the bounds.
        has_independent_widths: Whether a half-width can be NaN where its midpoint is finite.
    """

    loss_names: tuple[str, ...] = ()
    fitted_feature_indices: tuple[int, ...] = ()
    trained_layers: Sequence[IntervalDense] = ()
    has_point_estimate = False
    has_independent_widths = False

    def __init__(self, task: Task, loss_options: LossOptions, needs_adapt: bool) -> None:
        super().__init__(name="heads")
        self.task = task
        self.loss_options = loss_options
        self.num_members = len(loss_options.deltas)
        self.needs_adapt = needs_adapt

    def compute_logits(
        self,
        features: Sequence[Tensor],
        training: bool = False,
        sample_mask: Tensor | None = None,
        target: ExportTarget = ExportTarget.NONE,
    ) -> Logits:
        """Returns the logits that the loss trains, for `(rows, width)` features.

        In training, `sample_mask` is 1 for rows that count.
        """
        raise NotImplementedError

    def compute_corrected_logits(
        self, features: Sequence[Tensor], target: ExportTarget = ExportTarget.NONE
    ) -> Logits:
        """Returns the logits that the outputs use, after `fit_correction`."""
        return self.compute_logits(features, target=target)

    def aggregate_bounds(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """Reduces `(members, rows, classes)` bounds to their union."""
        return ops.min(lower, axis=0), ops.max(upper, axis=0)

    def compute_default_prediction(self, logits: Logits) -> Tensor | None:
        """Returns the prediction without costs, unless that is the most probable class."""
        return None

    def reset_correction(self) -> None:
        """Makes the corrected logits those of the current weights, without a correction."""

    def fit_correction(self, sample: HeadSample, members: Mapping[int, Self]) -> None:
        """Fits the non-trainable state of these heads, and of the given members' own heads."""


def validate_interval_level(level: float) -> float:
    if not isinstance(level, Real) or not 0 < level < 1:
        raise ValueError(
            f"`interval_level` must be a number between 0 and 1, such as 0.9. Received: {level!r}."
        )
    return float(level)
