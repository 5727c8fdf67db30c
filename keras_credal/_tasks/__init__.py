"""The task interface, which owns all knowledge of targets. A new kind of target is one subclass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypedDict

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from keras_credal._backend import ExportTarget, Tensor
from keras_credal._data._label_schema import LabelSchema
from keras_credal._data._names import validate_class_names
from keras_credal._tasks._parameters import MAX_COST_CLASSES, CalibrationParameters

VACUOUS_SLOPE = 1e4
"""Times a set's distance from the vacuous one, it limits a confidence or a threshold."""


class CredalOutputs(TypedDict):
    """The dictionary that every credal model returns: arrays from `predict`, tensors from a call.

    The first five have shape `(batch, ..., classes)`, and the others `(batch, ...)`. With
    `multi_label=True`, `prediction` and `undecided` also have a value for each label, the entropies
    are sums over the labels, and `undominated`, `maximin` and `maximax` are absent.

    Attributes:
        lower: Reachable lower probabilities.
        upper: Reachable upper probabilities.
        probabilities: The point prediction.
        undominated: Whether a class's upper bound reaches every other class's lower bound.
        conformal_set: The prediction set of `calibrate`.
        prediction: The class to act on; or for each label, 1 if it is present.
        undecided: Whether a label fails the decision rule. Only with `multi_label=True`.
        maximin: The class with the largest lower bound.
        maximax: The class with the largest upper bound.
        total_uncertainty: The upper entropy, in nats.
        aleatoric_uncertainty: The lower entropy.
        epistemic_uncertainty: Their difference.
        ood_score: The out-of-distribution (OOD) score to rank by; higher is more unusual.
        familiarity: Its p-value.
        unfamiliar: Whether the input is OOD or not finite.
        ambiguous: Whether the prediction fails the calibrated decision rule.
        abstain: `unfamiliar` or `ambiguous`.
    """

    lower: Tensor
    upper: Tensor
    probabilities: Tensor
    undominated: Tensor
    conformal_set: Tensor
    prediction: Tensor
    undecided: Tensor
    maximin: Tensor
    maximax: Tensor
    total_uncertainty: Tensor
    aleatoric_uncertainty: Tensor
    epistemic_uncertainty: Tensor
    ood_score: Tensor
    familiarity: Tensor
    unfamiliar: Tensor
    ambiguous: Tensor
    abstain: Tensor


class Logits(NamedTuple):
    """Logit intervals, shape `(members, rows, classes)`. Softmax members have no half-widths."""

    midpoints: Tensor
    half_widths: Tensor = None

    def divide(self, divisor: Tensor) -> Logits:
        return Logits(*(None if x is None else x / divisor for x in self))

    def shift_midpoints(self, offsets: Tensor) -> Logits:
        return self._replace(midpoints=self.midpoints + offsets)


class CredalBounds(NamedTuple):
    """Reachable bounds and their point prediction, each `(rows, classes)`."""

    lower: Tensor
    upper: Tensor
    probabilities: Tensor
    network_weight: Tensor | None = None
    """`(rows, 1)`: one minus the weight of the vacuous set, if an OOD detector sets that.
    Calibrated decisions then do not depend on the bounds, which a graph can omit."""


class LossOptions(NamedTuple):
    """One entry for each member. `renormalize=None` selects the cross-entropy of the midpoints."""

    deltas: tuple[float, ...]
    renormalize: tuple[bool, ...] | None = None
    label_smoothing: tuple[float, ...] = ()


class CalibrationScores(NamedTuple):
    """The statistics that calibration requires: two for each true class, and others for a row."""

    strata: np.ndarray
    """The index of each true class."""
    conformity: np.ndarray
    """The highest threshold at which `conformal_set` contains that class."""
    confidence: np.ndarray
    """The probability of the prediction."""
    is_error: np.ndarray
    """Whether the prediction is wrong, or so nearly tied that rounding could make it wrong."""
    is_referred: np.ndarray
    top_class: CredalBounds
    """The bounds and the probability of the most probable class."""
    is_top_class_correct: np.ndarray
    prediction: np.ndarray | None = None
    """The predicted class, if the task has `class_min_probabilities`."""
    target_counts: np.ndarray | None = None
    """Each row's number of true classes, unless that is always 1."""


def make_output_specs(
    num_classes: int, mask_keys: list[str], integer_keys: list[str], integer_shape: tuple[int, ...]
) -> dict[str, keras.KerasTensor]:
    """Returns the outputs that all tasks have, with the given masks of classes and integers."""
    groups = {
        ((num_classes,), "float32"): ["lower", "upper", "probabilities"],
        ((num_classes,), "bool"): mask_keys,
        (integer_shape, "int32"): integer_keys,
        ((), "float32"): [f"{x}_uncertainty" for x in ("total", "aleatoric", "epistemic")],
        ((), "bool"): ["ambiguous"],
    }
    return {key: keras.KerasTensor(*spec) for spec, keys in groups.items() for key in keys}


class Task(ABC):
    """Encodes targets, and defines the loss, bounds, outputs and scores that depend on them.

    A row is an example, or one of its steps or pixels. `y` holds encoded targets, one a row.
    """

    output_specs: dict[str, keras.KerasTensor]
    """The shape and dtype of each of `compute_outputs`' results for one row."""

    uniform_probability: float
    """Each class's point prediction under total ignorance."""

    is_multi_label = False

    initial_logit = 0.0
    """The initial bias of every midpoint."""

    residual_precision = 10.0
    """Of the prior that keeps the weights that `adapt` refits near the trained ones."""

    accepts_class_indices = False
    """Whether an integer below `num_classes` is an encoded target, and indexes class weights."""

    supports_distributions = False
    """Whether `calibrate` accepts `distribution_coverage`."""

    def __init__(self, num_classes: int, class_names: Iterable[str | int] | None = None) -> None:
        self.num_classes = num_classes
        self.class_names = validate_class_names(class_names, num_classes)
        self.label_schema = LabelSchema(num_classes, self.class_names)
        self.cost_shape: tuple[int, ...] = (
            num_classes if num_classes <= MAX_COST_CLASSES else 1,
        ) * 2

    @abstractmethod
    def encode_targets(
        self, y: ArrayLike | None, rank: int, sample_weight: ArrayLike | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Validates users' targets with `rank` leading axes. Returns them with one weight each."""

    @abstractmethod
    def get_strata(self, targets: np.ndarray) -> np.ndarray:
        """Returns an index below `num_classes` for each target, to stratify samples by."""

    def get_hard_labels(self, targets: np.ndarray) -> np.ndarray:
        """Returns the correct `prediction` for each target."""
        return self.get_strata(targets)

    @abstractmethod
    def make_weight_function(self, class_weight: Any) -> Callable[[np.ndarray], np.ndarray]:
        """Validates `class_weight`. Returns the function from encoded targets to their weights."""

    @abstractmethod
    def compute_loss(
        self, y: Tensor, logits: Logits, weights: Tensor, options: LossOptions
    ) -> tuple[Tensor, ...]:
        """Returns the terms of the loss, each `(members,)`."""

    @abstractmethod
    def compute_bounds(self, logits: Logits, target: ExportTarget) -> tuple[Tensor, Tensor]:
        """Returns each member's reachable lower and upper bounds."""

    @abstractmethod
    def compute_probabilities(self, lower: Tensor, upper: Tensor) -> Tensor:
        """Returns the point prediction for reachable bounds."""

    def compute_logits(self, probabilities: Tensor) -> Tensor:
        """Returns finite logits for a classifier's probabilities."""
        logits = ops.log(probabilities + 1e-30)  # The constant underflows in float16.
        return ops.where(logits < -70.0, -70.0, logits)  # `maximum` could drop a NaN.

    def predict_from_logits(self, logits: Tensor) -> Tensor | None:
        """Returns a classifier's own prediction, if rounding its probabilities could change it."""
        return None

    @abstractmethod
    def compute_log_odds(self, logits: Tensor) -> Tensor:
        """Returns the log-odds of each class."""

    @abstractmethod
    def compute_free_mass(self, lower: Tensor, upper: Tensor) -> Tensor:
        """Returns the probability that each row's bounds leave unassigned."""

    @abstractmethod
    def compute_outputs(
        self,
        bounds: CredalBounds,
        parameters: CalibrationParameters,
        default_prediction: Tensor | None = None,
        target: ExportTarget = ExportTarget.NONE,
    ) -> dict[str, Tensor]:
        """Applies the calibration to `bounds`. Returns every output but those about OOD inputs."""

    @abstractmethod
    def make_accuracy_metric(self, name: str) -> keras.Metric:
        """Returns the metric that `"accuracy"` stands for."""

    @abstractmethod
    def format_metric_inputs(
        self, metric: keras.Metric, y: Tensor, bounds: CredalBounds
    ) -> tuple[Tensor, Tensor]:
        """Returns `y_true` and `y_pred` in the format that `metric` expects."""

    @abstractmethod
    def expand_targets(self, y: np.ndarray) -> np.ndarray:
        """Returns `(rows, classes)` floats whose expectation is the true probability."""

    @abstractmethod
    def compute_log_normalizer(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's log-partition function and its gradient, the probabilities.

        The log loss is that function minus `sum(expand_targets(y) * logits)`. Runs on the host.
        """

    @abstractmethod
    def compute_log_loss(self, y: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """Returns each row's negative log-likelihood, on the host."""

    @abstractmethod
    def compute_calibration_scores(
        self,
        y: np.ndarray,
        bounds: CredalBounds,
        parameters: CalibrationParameters,
        default_prediction: np.ndarray | None,
    ) -> CalibrationScores:
        """Compares the decisions of `compute_outputs` with the targets, on the host."""

    # A task with `supports_distributions` overrides the methods below.

    def is_distribution(self, y: np.ndarray) -> np.ndarray:
        """Returns whether each target is a soft label, rather than a hard one."""
        raise NotImplementedError

    def compute_distribution_loss(self, y: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """Returns each row's cross-entropy against its whole soft label, on the host."""
        raise NotImplementedError

    def compute_distribution_scores(
        self, y: np.ndarray, bounds: CredalBounds, parameters: CalibrationParameters
    ) -> np.ndarray:
        """Returns each row's minimum `distribution_scale` that covers its target, on the host."""
        raise NotImplementedError

    def compute_distribution_width(
        self, bounds: CredalBounds, parameters: CalibrationParameters
    ) -> float:
        """Returns the mean width of `bounds` at `parameters.distribution_scale`, on the host."""
        raise NotImplementedError
