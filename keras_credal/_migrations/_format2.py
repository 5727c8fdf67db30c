"""Format 2, of release 0.3, in which weights were identified by class paths and positions."""

from collections.abc import Mapping

import numpy as np

from keras_credal._backend import Tensor, to_numpy
from keras_credal._inference._checksum import subsample_weight
from keras_credal._inference._prediction_layer import PredictionLayer
from keras_credal._inference._saving import SavedState
from keras_credal._migrations import _format1
from keras_credal._migrations._format1 import ReadFunction, get_entry_name
from keras_credal.layers._intervals import prefix_keys

_CALIBRATION_ARRAYS = ("temperature", "thresholds", "levels", "p_values", "costs")
_CALIBRATION_SCALARS = (
    *("is_calibrated", "ranks_by_entropy", "least_p_value", "false_alarms", "has_sets"),
    *("widening_odds", "widening_share", "min_probability", "has_costs", "has_referral"),
    *("referral_cost", "coverage", "per_class", "max_error", "confidence", "labelled_rows"),
    "familiarity_rows",
)
_PROTOTYPE_FIELDS = ("origin", "scale", "basis", "gains", "rest", "padding", "kernel", "bias")
_FUSION_FIELDS = ("medians", "inverse_steps", "gain", "offset", "knots", "inverse_gaps")
"""The two values that follow these in a file are skipped."""
_DETECTOR_KEYS = {
    "blend": ("ood", ("member_mask",)),
    "features": ("ood.features", _PROTOTYPE_FIELDS),
    "input_spaces/state": ("ood.downsampled_input", _PROTOTYPE_FIELDS),
    "input_spaces/state_1": ("ood.filter_responses", _PROTOTYPE_FIELDS),
    "limits": ("ood.range_check", ("anchors", "slopes")),
    "fusion": ("ood.fusion", _FUSION_FIELDS),
}
"""For each path below the detector: the key prefix, and the fields in their saved order."""

_MATCHES_ANY = -1
_MODULUS = 2**24 - 3


def read_state(read: ReadFunction, layers: Mapping[str, PredictionLayer]) -> SavedState:
    members = [f"_member_readouts/{get_entry_name('readout', i)}" for i in range(len(layers) - 1)]
    paths = dict(zip(layers, ["layers/readout", *members], strict=True))
    weights: dict[str, Tensor] = {}
    for prefix, layer in layers.items():
        weights |= prefix_keys(prefix, _read_layer(read, paths[prefix], layer))
    prefix, layer = next(iter(layers.items()))
    names = [get_entry_name("interval_dense", i) for i in range(layer.heads.num_members)]
    head_paths = [f"layers/readout/heads/members/{name}" for name in names]
    weights |= prefix_keys(prefix, _format1.read_heads(read, layer, head_paths))
    fingerprints = {prefix: read(f"{path}/stamp")[0] for prefix, path in paths.items()}

    def restore_checksum(prefix: str) -> None:
        checksum = layers[prefix].checksum
        if fingerprints[prefix] in (_MATCHES_ANY, _compute_fingerprint(layers[prefix])):
            checksum.update_checksum(is_required=fingerprints[prefix] != _MATCHES_ANY)
        else:
            checksum.invalidate_checksum()

    return SavedState(weights, restore_checksum)


def _read_layer(read: ReadFunction, path: str, layer: PredictionLayer) -> dict[str, Tensor]:
    *arrays, scalars = read(f"{path}/decisions")
    names: tuple[str, ...] = _CALIBRATION_ARRAYS + _CALIBRATION_SCALARS
    weights = prefix_keys("calibration", dict(zip(names, [*arrays, *scalars], strict=True)))
    weights["is_detector_fitted"] = read(f"{path}/stamp")[1]
    values = read(f"{path}/heads")
    names = ("directions", "offsets", "base_variance") if len(values) > 1 else ("logit_scale",)
    weights |= prefix_keys("legacy", dict(zip(names, values, strict=False)))
    for part, (prefix, fields) in _DETECTOR_KEYS.items():
        values = read(f"{path}/familiarity/{part}")
        weights |= prefix_keys(prefix, dict(zip(fields, values, strict=False)))
    if values := read(f"{path}/{_format1.CONFIG_KEY}"):
        members = [i for i, options in enumerate(layer.heads.options) if options.distance_aware]
        keys = [f"{field}_{index}" for index in members for field in _format1.REGION_FIELDS]
        weights |= prefix_keys(
            f"legacy.{_format1.CONFIG_KEY}", dict(zip(keys, values, strict=True))
        )
    return weights


def _compute_fingerprint(layer: PredictionLayer) -> int:
    samples = [to_numpy(subsample_weight(x)) for x in layer.checksum.list_weights()]
    bits = np.concatenate([np.zeros(1, "float32"), *samples]).view("int32")
    bits ^= bits >> 15
    return int(np.sum(bits * bits, dtype="int32")) % _MODULUS
