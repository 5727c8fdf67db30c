"""Format 1, of releases 0.1 and 0.2.

Its distance model cannot be converted to an OOD detector without the training rows. It is retained,
in later files too, and gives the same outputs until the next `adapt`.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from keras import ops

from keras_credal._backend import Tensor, compute_argmax, to_numpy
from keras_credal._heads._interval_heads import IntervalHeads
from keras_credal._inference._feature_extractor import BackboneOutputs, flatten_positions
from keras_credal._inference._prediction_layer import PredictionLayer
from keras_credal._inference._saving import SavedState
from keras_credal._ood import OODDetector
from keras_credal._tasks._parameters import NO_THRESHOLD, P_VALUE_TABLE_SIZE
from keras_credal.layers._intervals import StateLayer, prefix_keys

type ReadFunction = Callable[[str], list[np.ndarray]]

CONFIG_KEY = "format1_distances"
REGION_FIELDS = ("origin", "means", "damping", "inverse_limits")

_UNCALIBRATED_THRESHOLD = 1e3
_NEAR_ZERO = 1e-30
"""Disables a term. A product with exactly zero crashes the TFLite converter."""


class Format1Distances(StateLayer):
    """For each distance-aware member: an origin, class means, a metric and three inverse limits."""

    def __init__(self, heads: IntervalHeads, allow_missing: bool) -> None:
        super().__init__(name=CONFIG_KEY)
        self.allow_missing = allow_missing
        self.regions = []
        for index, head in enumerate(heads.trained_layers):
            width = head.kernel.shape[0]
            shapes = [(1, width), (head.units, width), (width, min(32, width)), (3,)]
            fields = zip(REGION_FIELDS, shapes, strict=True)
            fields = fields if heads.options[index].distance_aware else zip()
            self.regions.append([self.add_state(f"{x}_{index}", s, _NEAR_ZERO) for x, s in fields])

    def compute_contamination(self, inputs: BackboneOutputs) -> Tensor:
        """Returns shape `(members, rows)`."""
        sizes = [ops.abs(x) for x in inputs.member_inputs]
        sizes = [ops.where(x < 1e18, x, 0.0) if self.allow_missing else x for x in sizes]
        peaks = [ops.max(x, axis=tuple(range(1, x.ndim))) if x.ndim > 1 else x for x in sizes]
        peak = functools.reduce(ops.maximum, peaks) if peaks else None
        values = [
            _compute_contamination(region, x, peak) if region else ops.zeros_like(x[..., 0])
            for region, x in zip(self.regions, inputs.features, strict=True)
        ]
        return ops.stack([flatten_positions(x) for x in values])


def _compute_contamination(region: Sequence[Tensor], features: Tensor, peak: Tensor) -> Tensor:
    """`peak` is each example's largest input magnitude, or `None`. The result may be NaN."""
    origin, means, damping, inverse_limits = region
    x = features - origin[0]
    norm = ops.sqrt(ops.maximum(ops.sum(x * x, axis=-1), 1e-8))
    distance = _compute_distance(x / norm[..., None], means, damping) * inverse_limits[0]
    ramp = min(0.8 * math.sqrt(max(means.shape[0] / 10, 1)), 3.0)
    size = norm * inverse_limits[1]
    if peak is not None:
        size = ops.maximum(size, peak[(..., *[None] * (x.ndim - 2))] * inverse_limits[2])
    score = ops.relu((distance - 0.8) / ramp) ** 3
    return ops.minimum(ops.maximum(score, ops.relu(size - 1)), 1.0)


def _compute_distance(x: Tensor, means: Tensor, damping: Tensor) -> Tensor:
    """The distance to the nearest mean, in the metric `I - damping @ damping.T`.

    It is recomputed directly for that mean, because the expanded square loses too many digits.
    """
    damped = means - ops.matmul(ops.matmul(means, damping), ops.transpose(damping))
    similarity = ops.matmul(x, ops.transpose(damped)) - ops.sum(means * damped, axis=-1) * 0.5
    offset = x - ops.take(means, compute_argmax(similarity), axis=0)
    projection = ops.matmul(offset, damping)
    square = ops.sum(offset * offset, -1) - ops.sum(projection * projection, -1)
    return ops.sqrt(ops.maximum(square, 1e-12))


def read_state(read: ReadFunction, layers: Mapping[str, PredictionLayer]) -> SavedState:
    (own_prefix, own), *members = layers.items()
    root = "layers/interval_readout"
    paths = [f"{root}/members/{get_entry_name('member', i)}" for i in range(own.heads.num_members)]
    weights: dict[str, Tensor] = {}
    if values := read("layers/softmax_readout"):
        weights |= prefix_keys(own_prefix, _convert_calibration(*values))
    elif read(root):
        weights |= prefix_keys(own_prefix, _read_interval_state(read, root, paths))
        weights |= prefix_keys(own_prefix, read_heads(read, own, [f"{x}/head" for x in paths]))
        for index, (prefix, _) in enumerate(members):
            path = f"_member_readouts/{get_entry_name('interval_readout', index)}"
            weights |= prefix_keys(prefix, _read_interval_state(read, path, [paths[index]]))
    else:
        raise ValueError("The file does not contain the weights of a credal model.")
    for prefix, layer in layers.items():
        weights[f"{prefix}.is_detector_fitted"] = np.float32(0)
        if layer.detector is not None:
            unfitted = OODDetector(layer.detector.layout).get_keyed_weights()
            weights |= {f"{prefix}.ood.{key}": to_numpy(x) for key, x in unfitted.items()}

    def restore_checksum(prefix: str) -> None:
        layer = layers[prefix]
        layer.checksum.update_checksum(layer.heads.needs_adapt or layer.is_calibrated)

    return SavedState(weights, restore_checksum)


def _read_interval_state(read: ReadFunction, path: str, members: list[str]) -> dict[str, Tensor]:
    thresholds, ood_threshold = read(path)
    scales, temperatures = np.transpose([read(member) for member in members])
    temperature = temperatures[0] if ood_threshold < _UNCALIBRATED_THRESHOLD else 1.0
    weights = _convert_calibration(thresholds, ood_threshold, temperature)
    weights["legacy.logit_scale"] = (scales * temperature / temperatures)[:, None, None]
    for index, member in enumerate(members):
        region = zip(REGION_FIELDS, read(f"{member}/region"), strict=False)
        weights |= {f"legacy.{CONFIG_KEY}.{field}_{index}": value for field, value in region}
    return weights


def _convert_calibration(
    thresholds: np.ndarray, ood_threshold: np.ndarray, temperature: Tensor
) -> dict[str, Tensor]:
    """Format 1 stored one threshold on epistemic uncertainty. Its rate is assumed to be 0.05."""
    parameters = {"temperature": temperature}
    if ood_threshold < _UNCALIBRATED_THRESHOLD:
        parameters |= {
            "thresholds": thresholds,
            "levels": np.full(P_VALUE_TABLE_SIZE, ood_threshold),
            "p_values": np.ones(P_VALUE_TABLE_SIZE),
            "is_calibrated": 1.0,
            "ranks_by_entropy": 1.0,
            "least_p_value": 0.05,
            "false_alarms": 0.05,
            "has_sets": float(thresholds.max() > NO_THRESHOLD),
        }
    return prefix_keys("calibration", parameters)


def read_heads(read: ReadFunction, layer: PredictionLayer, paths: list[str]) -> dict[str, Tensor]:
    """Keras saved each `IntervalDense` by position, in the order of its `weights`."""
    return {
        f"heads.dense_{index}.{weight.name}": value
        for index, head in enumerate(layer.heads.trained_layers)
        for weight, value in zip(head.weights, read(paths[index]), strict=True)
    }


def get_entry_name(name: str, index: int) -> str:
    """Keras's name for entry `index` of a list."""
    return f"{name}_{index}" if index else name
