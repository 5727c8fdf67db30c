"""Trains one case's model through public calls, and measures its refusals."""

from functools import cache
from typing import NamedTuple

import keras
import numpy as np

import keras_credal as kc
from benchmarks.refusals.cases import Case, Rows

FALSE_ALARMS = 0.05


class Rates(NamedTuple):
    """Fractions of rows that are `unfamiliar`, and the limit on the first."""

    protected: float
    overall: float
    noise: float
    limit: float


class Result(NamedTuple):
    uncalibrated: Rates
    calibrated: Rates
    accuracy: float
    plain_accuracy: float
    """Of the same weights with `distance_aware=False`."""


def compute_limit(kind: str, overall: float, calibration_size: int, test_size: int) -> float:
    """Returns the highest acceptable rate on the protected rows.

    Args:
        kind: A subpopulation may have twice the overall rate plus five points, and clean rows 5%.
        overall: The rate on all test rows.
        calibration_size: 0 before calibration. After it, 5% is the expected rate, and so the limit
            includes two standard errors.
        test_size: The number of protected rows.
    """
    if kind == "subpopulation":
        return 2 * overall + 0.05
    if not calibration_size:
        return FALSE_ALARMS
    variance = FALSE_ALARMS * (1 - FALSE_ALARMS) * (1 / calibration_size + 1 / test_size)
    return float(FALSE_ALARMS + 2 * np.sqrt(variance))


def build_model(shape: tuple[int, ...], class_count: int, distance_aware: bool) -> kc.CreNet:
    layers = [keras.layers.Flatten(), keras.layers.Dense(48, "relu")]
    if len(shape) == 2:
        layers[0] = keras.layers.GlobalMaxPooling1D()
        layers.insert(0, keras.layers.Conv1D(16, 9, 4, activation="relu"))
    elif len(shape) == 3:
        layers.insert(0, keras.layers.Conv2D(8, 5, 3, activation="relu"))
    backbone = keras.Sequential([keras.Input(shape), *layers])
    return kc.CreNet(backbone, class_count, distance_aware=distance_aware)


@cache
def _get_cached_model(shape: tuple[int, ...], class_count: int, distance_aware: bool) -> kc.CreNet:
    model = build_model(shape, class_count, distance_aware)
    model.compile(keras.optimizers.Adam(0.01))
    return model


def get_untrained_model(shape: tuple[int, ...], class_count: int) -> kc.CreNet:
    """Resets all the state of a cached model, because tracing a new one takes longer than a run."""
    model = _get_cached_model(shape, class_count, distance_aware=True)
    model.set_weights(build_model(shape, class_count, distance_aware=True).get_weights())
    for variable in model.optimizer.variables:
        if variable.name != "learning_rate":
            variable.assign(keras.ops.zeros_like(variable))
    return model


def run_case(case: Case, rng: np.random.Generator) -> Result:
    x, y = case.held_out
    half = len(x) // 2
    protected: Rows = case.protected or (x[half:], y[half:])
    class_count = int(max(y.max(), protected[1].max())) + 1
    model = get_untrained_model(x.shape[1:], class_count)
    for arguments in case.fit_calls:
        model.fit(**arguments, verbose=0)

    noise = rng.uniform(x.min(), x.max(), (200, *x.shape[1:])).astype("float32")
    inputs = np.concatenate([protected[0], x[half:], noise])
    boundaries = [len(protected[0]), len(inputs) - len(noise)]

    def compute_rates(is_unfamiliar: np.ndarray, calibration_size: int) -> Rates:
        rate, overall, noise_rate = (float(x.mean()) for x in np.split(is_unfamiliar, boundaries))
        limit = compute_limit(case.kind, overall, calibration_size, boundaries[0])
        return Rates(rate, overall, noise_rate, limit)

    plain = _get_cached_model(x.shape[1:], class_count, distance_aware=False)
    plain.backbone.set_weights(model.backbone.get_weights())
    plain.head.set_weights(model.head.get_weights())
    data = arguments["x"]
    data = data.take(arguments["steps_per_epoch"]) if "steps_per_epoch" in arguments else data
    plain.adapt(data, arguments.get("y"), verbose=0)
    outputs = model.predict(inputs, batch_size=len(inputs), verbose=0)
    accuracy, plain_accuracy = (
        float(np.mean(prediction[: boundaries[0]] == protected[1]))
        for prediction in (outputs["prediction"], np.asarray(plain(protected[0])["prediction"]))
    )
    model.calibrate(x[:half], false_alarms=FALSE_ALARMS, verbose=0)
    calibrated = model.predict(inputs, batch_size=len(inputs), verbose=0)
    return Result(
        compute_rates(outputs["unfamiliar"], 0),
        compute_rates(calibrated["unfamiliar"], half),
        accuracy,
        plain_accuracy,
    )
