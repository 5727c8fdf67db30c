"""The parameters that `calibrate` sets, their storage as weights, and the widening of bounds."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_credal._backend import ExportTarget, Tensor, is_concrete, read_variable
from keras_credal.layers._intervals import StateLayer
from keras_credal.ops._bounds import contaminate_bounds

NO_THRESHOLD = -1.0
"""Includes every class in the conformal set."""

P_VALUE_TABLE_SIZE = 128

MAX_COST_CLASSES = 256
"""A model with more classes stores no cost matrix, whose size is quadratic in the classes."""

type Flags = tuple[tuple[str, float], ...]
"""The names and the values of scalar weights, which a graph treats as constants."""


class CalibrationParameters(NamedTuple):
    """Floats and arrays on the host, or tensors in a graph. The defaults mean "not calibrated".

    Flags are 0 or 1. A rate or count of 0 was not requested, or was not recorded. The field names
    are keys in saved files; a field that a file lacks loads as its default.
    """

    temperature: Tensor = 1.0
    thresholds: Tensor = NO_THRESHOLD
    """`(classes,)`: the probability or unwidened upper bound that puts a class in the set."""
    levels: Tensor = 0.0
    """`(P_VALUE_TABLE_SIZE,)`: OOD scores, ascending."""
    p_values: Tensor = 0.0
    """`(P_VALUE_TABLE_SIZE,)`: the p-value of a score that does not exceed each level."""
    costs: Tensor = 0.0
    """`(classes, classes)`, or `(2, 2, labels)` for a multi-label model."""
    is_calibrated: Tensor = 0.0
    ranks_by_entropy: Tensor = 0.0
    """Whether the OOD score is the epistemic uncertainty, because no detector is fitted."""
    least_p_value: Tensor = 0.0
    false_alarms: Tensor = 0.0
    has_sets: Tensor = 0.0
    has_point_estimate: Tensor = 0.0
    """Whether `conformal_set` and `referral_cost` use `probabilities`, as opposed to the bounds."""
    widening_odds: Tensor = 1.0
    widening_share: Tensor = 0.0
    min_probability: Tensor = 0.0
    has_costs: Tensor = 0.0
    has_referral: Tensor = 0.0
    referral_cost: Tensor = 0.0
    distribution_scale: Tensor = 0.0
    """The size of `widen_to_distributions`, which 0 disables. The next three are its shape."""
    distribution_exponent: Tensor = 1.0
    distribution_offset: Tensor = 0.01
    distribution_lower_ratio: Tensor = 1.0
    has_detector_rows: Tensor = 0.0
    """Whether held-out rows have changed the OOD detector, so that `calibrate` excludes them."""
    has_detector_groups: Tensor = 0.0
    """Whether all those rows were selected by group."""
    has_class_offsets: Tensor = 0.0
    class_offsets: Tensor = 0.0
    """`(classes,)`: added to the logits before the temperature, to correct the class priors."""
    has_class_min_probabilities: Tensor = 0.0
    class_min_probabilities: Tensor = 0.0
    """`(classes,)`: replaces `min_probability` for each predicted class."""

    # The remaining fields only record the request.
    coverage: Tensor = 0.0
    per_class: Tensor = 0.0
    max_error: Tensor = 0.0
    confidence: Tensor = 0.0
    labelled_rows: Tensor = 0.0
    familiarity_rows: Tensor = 0.0
    distribution_coverage: Tensor = 0.0
    group_count: Tensor = 0.0
    stratum_count: Tensor = 0.0


class CalibrationStore(StateLayer):
    """Holds each of the `CalibrationParameters` as a weight of the same name."""

    def __init__(self, num_classes: int, cost_shape: tuple[int, ...]) -> None:
        super().__init__(name="calibration")
        shapes = {
            "thresholds": (num_classes,),
            "class_offsets": (num_classes,),
            "class_min_probabilities": (num_classes,),
            "levels": (P_VALUE_TABLE_SIZE,),
            "p_values": (P_VALUE_TABLE_SIZE,),
            "costs": cost_shape,
        }
        for name, default in CalibrationParameters._field_defaults.items():
            setattr(self, name, self.add_state(name, shapes.get(name, ()), default))

    def get_parameters(self) -> CalibrationParameters:
        values = (read_variable(getattr(self, name)) for name in CalibrationParameters._fields)
        return CalibrationParameters(*(x if x.ndim else float(x) for x in values))

    def get_graph_parameters(
        self, target: ExportTarget, flags: Flags = ()
    ) -> CalibrationParameters:
        """Returns tensors, except for `flags` or in an export, so unused options add no ops."""
        if target is not ExportTarget.NONE:
            return self.get_parameters()
        constants = dict(flags)
        return CalibrationParameters._make(
            constants[name] if name in constants else ops.convert_to_tensor(getattr(self, name))
            for name in CalibrationParameters._fields
        )

    def set_parameters(self, parameters: CalibrationParameters) -> None:
        for name, value in parameters._asdict().items():
            weight = getattr(self, name)
            weight.assign(np.broadcast_to(value, weight.shape).astype("float32"))


def select_branch[Result](
    condition: Tensor, if_true: Callable[[], Result], if_false: Callable[[], Result]
) -> Result:
    """Runs one branch if `condition` is known, and otherwise adds a conditional to the graph."""
    if isinstance(condition, bool) or is_concrete(condition):
        return if_true() if condition else if_false()
    return ops.cond(condition, if_true, if_false)


def select_rejection_rule(
    parameters: CalibrationParameters,
    exceeds_referral_cost: Callable[[], Tensor],
    exceeds_error_limit: Callable[[], Tensor],
    apply_default_rule: Callable[[], Tensor],
) -> Tensor:
    """Applies whichever of the first two rules `calibrate` has set, or otherwise the third."""
    has_error_limit = parameters.min_probability > 0

    def apply_with_referral() -> Tensor:
        refer = exceeds_referral_cost()
        return select_branch(has_error_limit, lambda: refer | exceeds_error_limit(), lambda: refer)

    return select_branch(
        parameters.has_referral > 0,
        apply_with_referral,
        lambda: select_branch(has_error_limit, exceeds_error_limit, apply_default_rule),
    )


def widen_odds(
    lower: Tensor, upper: Tensor, odds: Tensor, contamination: Tensor
) -> tuple[Tensor, Tensor]:
    """Moves each bound's odds outwards by the factor `odds`, then applies `contamination`.

    Reachable bounds stay reachable, and 0 and 1 stay exact. Also accepts NumPy arrays.
    """
    base = 1 / (1 - contamination)
    slope = (odds - 1) / (1 - contamination)
    gain = (base - 1) + slope * upper  # Excludes the 1, which would absorb it in float16.
    return lower / (base + slope * (1 - lower)), upper + (1 - upper) * (gain / (1 + gain))


def widen_bounds(
    lower: Tensor, upper: Tensor, parameters: CalibrationParameters
) -> tuple[Tensor, Tensor]:
    odds, epsilon = parameters.widening_odds, parameters.widening_share
    # At odds of 1, `widen_odds` multiplies by zero, which the TFLite converter miscompiles.
    return select_branch(
        odds > 1,
        lambda: widen_odds(lower, upper, odds, epsilon),
        lambda: select_branch(
            epsilon > 0, lambda: contaminate_bounds(lower, upper, epsilon), lambda: (lower, upper)
        ),
    )
