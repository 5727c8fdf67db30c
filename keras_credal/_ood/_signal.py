"""The interface of an OOD signal, and the records that signals receive."""

from typing import Any, NamedTuple, Self

import numpy as np
from keras import ops

from keras_credal._backend import Tensor, to_numpy
from keras_credal.layers._intervals import StateLayer

type Shape = tuple[int | None, ...]
type Namespace = Any
"""`numpy` or `keras.ops`, so that one formula serves both `adapt` and the graph."""

SAMPLE_SIZE = 4096
"""The number of examples that `adapt` samples. Twice as many did not improve detection."""

NEAR_ZERO = 1e-30
"""A factor that disables a term. A product with exactly zero crashes the TFLite converter."""


class DetectorLayout(NamedTuple):
    """Determines the shapes of a detector's state. Shapes exclude the batch axis."""

    width: int
    classes: int
    member_inputs: tuple[Shape, ...]
    """A member's continuous inputs. Tokens and strings are not listed."""
    raw_inputs: tuple[Shape, ...]
    """The shared model's continuous inputs, if there is one."""
    network_size: int
    """The number of weights in one member's backbone and head."""
    allow_missing: bool
    members: int = 1
    """The number of members whose features have this width."""


class InputSummary(NamedTuple):
    """The `(batch, k)` statistics of the inputs that the detector scores."""

    extremes: list[Tensor]
    """For the range check: one for each member input, and then for each raw input."""
    signals: dict[str, Tensor]
    """The result of each input signal's `summarize_inputs`, by the signal's name."""


class DetectorSample(NamedTuple):
    """The training sample. An example has one row, or one for each of its steps or pixels."""

    summary: InputSummary
    example_indices: np.ndarray
    labels: np.ndarray
    input_hashes: np.ndarray
    is_representative: np.ndarray | None = None
    """False for each row that was retained only for being unusual. By default, none was."""
    shingles: np.ndarray | None = None
    """Each example's `hash_shingles`."""


class DistinctRows(NamedTuple):
    """One example's rows for each source record, in a pseudo-random order, unusual ones last."""

    indices: np.ndarray
    labels: np.ndarray
    ranks: np.ndarray
    """The index of each row's example among the distinct examples."""
    repeats: np.ndarray
    """The number of rows in the sample with each distinct example's inputs, or near-duplicates."""
    is_representative: np.ndarray
    """False for each row that was retained only for being unusual."""
    blocks: np.ndarray
    """Consecutive indices in order of rank. Dependent rows share one, and are held out together."""
    subpopulations: list[np.ndarray]
    """The ranks of the examples in each candidate minority, such as those with a rare value.
    Input signals append the minorities that they find, for the signals that are fitted later."""
    has_rare_values: bool
    """Whether a minority of a table's rows has a rare value. In word counts, most rows have one."""


class HeadOutputs(NamedTuple):
    """The `(..., width)` features, and the `(..., classes)` mean of the members' logits."""

    features: Tensor
    logits: Tensor


class Signal[Values](StateLayer):
    """Computes scores that are high for OOD rows. To add one, list it in `SIGNAL_TYPES`.

    Subclass `DistanceSignal` or `ConfidenceSignal`.

    Attributes:
        num_scores: The number of scores for each row.
        budget_used: The number of weights to subtract from the other signals' budget.
    """

    num_scores = 1
    budget_used = 0

    @classmethod
    def from_layout(cls, layout: DetectorLayout, budget: float) -> Self | None:
        """Returns a signal of at most `budget` weights, or `None` if it does not apply."""
        raise NotImplementedError

    def compute_scores(self, x: Values) -> list[Tensor]:
        """Returns tensors with `num_scores` columns in total, finite even before any fit."""
        raise NotImplementedError

    def compute_masked_scores(self, x: Values, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns `(rows, num_scores)` scores, and the same as if each row's class were unknown."""
        scores = self.compute_host_scores(x)
        return scores, scores

    def compute_host_scores(self, x: Values) -> np.ndarray:
        return np.hstack([to_numpy(values) for values in self.compute_scores(x)])


class DistanceSignal(Signal[Tensor]):
    """Scores the inputs or the features. It is fitted with held-out rows, so it can flag a row.

    Attributes:
        reads_features: Whether it scores each row's features, or each example's inputs.
    """

    reads_features = False

    def summarize_inputs(self, member_inputs: list[Tensor]) -> Tensor:
        """Reduces the inputs to the `(batch, k)` values that the other methods receive."""
        raise NotImplementedError

    def fit_state(self, x: np.ndarray, rows: DistinctRows) -> np.ndarray:
        """Fits on `x[rows.indices]`. Returns each row's scores as a held-out row, or NaN."""
        raise NotImplementedError

    def extend_state(self, x: np.ndarray, labels: np.ndarray, median_score: float) -> None:
        """Lowers the first score of new training rows towards `median_score`."""


class ConfidenceSignal(Signal[HeadOutputs]):
    """Scores the logits. It ranks rows and flags none, because training rows cannot be held out
    from the network: one that overfits is less confident on every new row."""

    def fit_state(self, x: HeadOutputs) -> None:
        """Fits on training rows. The detector standardises the scores afterwards."""

    def compute_masked_scores(
        self, x: HeadOutputs, labels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        is_other = np.arange(x.logits.shape[-1]) != labels[:, None]
        masked = x._replace(logits=x.logits[is_other].reshape(len(labels), -1))
        return self.compute_host_scores(x), self.compute_host_scores(masked)


class RecordLayer[Record](StateLayer):
    """Holds each field of a `NamedTuple` as a non-trainable weight of the same name."""

    def __init__(self, initial: Any, name: str) -> None:
        super().__init__(name=name)
        self._record_type = type(initial)
        for field, value in initial._asdict().items():
            self.add_state(field, np.shape(value), value)

    def get_tensors(self) -> Record:
        return self._record_type(*map(ops.convert_to_tensor, self.weights))

    def get_arrays(self) -> Record:
        return self._record_type(*map(to_numpy, self.weights))

    def assign_record(self, record: Any) -> None:
        self.set_weights([np.asarray(value, "float32") for value in record])


def multiply_last_axis(x: Tensor, matrix: Tensor, xp: Namespace) -> Tensor:
    """`x @ matrix`. Above rank 2, Keras's `matmul` has dynamic shapes, which GPU delegates lack."""
    return xp.matmul(x, matrix) if x.ndim == 2 else xp.einsum("...i,ij->...j", x, matrix)


def replace_nan(x: Tensor, xp: Namespace) -> Tensor:
    """Replaces NaN with 0. GPU delegates lack the `x != x` that `isnan` converts to."""
    return xp.where(xp.abs(x) >= 0, x, 0.0)
