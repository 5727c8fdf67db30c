"""Saves the prediction layers' weights under explicit keys, independent of any class name."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import keras
import numpy as np

from keras_credal._backend._workarounds import WeightStore
from keras_credal._inference._prediction_layer import PredictionLayer
from keras_credal._tasks._parameters import CalibrationParameters
from keras_credal.layers._intervals import prefix_keys


class SavedState(NamedTuple):
    """The contents of a file, for prediction layers that each have a key prefix."""

    weights: dict[str, np.ndarray]
    restore_checksum: Callable[[str], None]
    """Takes a prefix, once the backbones are loaded."""


def get_keyed_weights(layers: Mapping[str, PredictionLayer]) -> dict[str, keras.Variable]:
    """A weight that an ensemble shares with a member has only the ensemble's key."""
    entries: dict[int, tuple[str, keras.Variable]] = {}
    for prefix, layer in layers.items():
        for key, weight in prefix_keys(prefix, layer.get_keyed_weights()).items():
            entries.setdefault(id(weight), (key, weight))
    return dict(entries.values())


def write_state(store: WeightStore, layers: Mapping[str, PredictionLayer]) -> None:
    for key, weight in get_keyed_weights(layers).items():
        store[key] = weight
    for prefix, layer in layers.items():
        store[f"{prefix}.checksum"] = layer.checksum.compute_file_checksum()


def read_state(store: WeightStore, layers: Mapping[str, PredictionLayer]) -> SavedState:
    weights = {key: np.asarray(store[key]) for key in store.keys()}  # noqa: SIM118
    checksums = {prefix: weights.pop(f"{prefix}.checksum", np.full(4, np.nan)) for prefix in layers}
    return SavedState(weights, lambda x: layers[x].checksum.restore_checksum(checksums[x]))


def load_state(state: SavedState, layers: Mapping[str, PredictionLayer]) -> None:
    """A layer whose statistics differ in structure from the file's is left stale."""
    weights = get_keyed_weights(layers)
    trained = {id(x) for layer in layers.values() for x in layer.heads.trainable_variables}
    for key, weight in weights.items():
        shape = np.shape(state.weights[key]) if key in state.weights else None
        if shape != tuple(weight.shape) and (shape is not None or id(weight) in trained):
            raise ValueError(
                f"The file must have a weight {key!r} of shape {tuple(weight.shape)}. Received: "
                f"{shape}. Build the model with the arguments of the one that was saved."
            )
    unmatched = {key for key in weights.keys() ^ state.weights.keys() if ".calibration." not in key}
    for prefix, layer in layers.items():
        layer.calibration.set_parameters(CalibrationParameters())
        layer.on_loaded = functools.partial(state.restore_checksum, prefix)
        if any(key.startswith(f"{prefix}.") for key in unmatched):
            layer.on_loaded = functools.partial(_mark_stale, layer)
    for key in weights.keys() & state.weights.keys():
        weights[key].assign(state.weights[key])


def _mark_stale(layer: PredictionLayer) -> None:
    layer.is_detector_fitted.assign(False)
    if layer.heads.needs_adapt or layer.is_calibrated:
        layer.checksum.invalidate_checksum()
    else:
        layer.checksum.update_checksum(is_required=False)
