"""Opens models saved in earlier formats. No other package knows about those formats."""

from collections.abc import Mapping, Sequence

import numpy as np

from keras_credal._backend import to_numpy
from keras_credal._backend._workarounds import WeightStore, make_store_reader
from keras_credal._heads._interval_heads import IntervalHeads
from keras_credal._inference._prediction_layer import PredictionLayer
from keras_credal._inference._saving import SavedState, get_keyed_weights
from keras_credal._migrations import _format1, _format2
from keras_credal._migrations._legacy_outputs import LegacyOutputs
from keras_credal._ood._signal import NEAR_ZERO

_CONFIG_KEY = "legacy_version"
_NEW_WEIGHTS = {
    ".heads.correction.": 0.0,
    ".legacy.is_replaced": 0.0,
    ".ood.confidence.": NEAR_ZERO,
    ".ood.weighting.": NEAR_ZERO,
}
"""The parts that earlier formats lack, and the value that disables each."""


def get_legacy_config(layer: PredictionLayer) -> dict[str, int]:
    """Returns the config entries for state that a model retains from an earlier format."""
    return {} if layer.legacy is None else {_CONFIG_KEY: 1 if layer.legacy.distances else 2}


def pop_legacy_config(config: dict[str, object], version: int) -> object:
    """Removes those entries. Returns the argument for `add_legacy_state`, or `None`."""
    version = 1 if config.pop(_format1.CONFIG_KEY, False) else version
    return config.pop(_CONFIG_KEY, version if version <= 2 else None)


def add_legacy_state(layer: PredictionLayer, version: object) -> LegacyOutputs:
    legacy = layer.legacy if isinstance(layer.legacy, LegacyOutputs) else LegacyOutputs(layer)
    layer.legacy = legacy
    has_distances = version == 1 and isinstance(layer.heads, IntervalHeads) and layer.detector
    if has_distances and legacy.distances is None:
        legacy.distances = _format1.Format1Distances(layer.heads, layer.allow_missing)
    return legacy


def add_saved_legacy_state(store: WeightStore, layers: Mapping[str, PredictionLayer]) -> bool:
    """Prepares a new model for the weights of an earlier one. Returns whether it changed."""
    keys = set(store.keys())
    incomplete = [
        layer
        for prefix, layer in layers.items()
        if layer.legacy is None and (not keys or f"{prefix}.legacy.is_replaced" in keys)
    ]
    for layer in incomplete:
        add_legacy_state(layer, 2)
    return bool(incomplete)


def inherit_legacy_state(layer: PredictionLayer, members: Sequence[PredictionLayer]) -> None:
    """An ensemble computes its bounds as an earlier format did if any of its members does."""
    sources = {i: x.legacy for i, x in enumerate(members) if x.legacy is not None}
    if not sources:
        return
    legacy = add_legacy_state(layer, 1 if any(x.distances for x in sources.values()) else 2)
    sources = {i: x for i, x in sources.items() if not to_numpy(x.is_replaced)}
    legacy.is_replaced.assign(float(not sources))
    scales = np.ones(legacy.logit_scale.shape)
    for index, source in sources.items():
        scales[index] = to_numpy(source.logit_scale)[0]
        if legacy.distances and source.distances:
            pairs = zip(legacy.distances.regions[index], source.distances.weights, strict=True)
            for weight, value in pairs:
                weight.assign(to_numpy(value))
    legacy.logit_scale.assign(scales)


def read_legacy_state(store: WeightStore, layers: Mapping[str, PredictionLayer]) -> SavedState:
    """Converts the weights of the model's own layer, which is first, and of its members' layers."""
    read = make_store_reader(store)
    state = (_format2 if read("layers/readout/stamp") else _format1).read_state(read, layers)
    for key, weight in get_keyed_weights(layers).items():
        for value in (value for part, value in _NEW_WEIGHTS.items() if part in key):
            state.weights[key] = np.full(weight.shape, value, "float32")

    def finish_loading(prefix: str) -> None:
        layers[prefix].heads.reset_correction()
        state.restore_checksum(prefix)

    return state._replace(restore_checksum=finish_loading)
