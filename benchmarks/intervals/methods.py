"""Trains each method on a task, and scores its bounds against the true probabilities."""

from collections.abc import Callable
from functools import partial

import keras
import numpy as np
from scipy import stats
from scipy.special import expit, logsumexp, softmax

import keras_credal as kc
from benchmarks.intervals.tasks import BATCH_SIZE, LEARNING_RATE, TEST_ROW_COUNT, Task

NUM_MEMBERS = 5
LEVEL = 0.9
TOLERANCE = 1e-3
PAPER_OPTIONS = {"distance_aware": False, "sharpen": False, "normalize": "batch"}
DECALIBRATION_ALPHAS = (0.8, 0.9, 0.95, 0.98, 0.99)

type Bounds = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Lower, upper and point probabilities for the test rows."""
type Method = Callable[[Task, np.ndarray, np.ndarray, int], dict[str, Bounds]]


def score_bounds(bounds: Bounds, truth: np.ndarray) -> dict[str, float]:
    """Means over (row, class) pairs. The interval score is Gneiting and Raftery's (2007)."""
    lower, upper, point = map(np.float64, bounds)
    distance = np.maximum(lower - truth, 0) + np.maximum(truth - upper, 0)
    return {
        "coverage": np.mean(distance <= TOLERANCE),
        "width": np.mean(upper - lower),
        "interval_score": np.mean(upper - lower + 2 / (1 - LEVEL) * distance),
        "log_loss": -np.sum(truth * np.log(point + 1e-12), axis=1).mean(),
        "accuracy": truth[np.arange(len(truth)), point.argmax(axis=1)].mean(),
    }


def predict_bounds(model: keras.Model, task: Task) -> Bounds:
    outputs = model.predict(task.x[:TEST_ROW_COUNT], verbose=0)
    return outputs["lower"], outputs["upper"], outputs["probabilities"]


def _run_credal(
    label: str, options: dict[str, object], task: Task, x: np.ndarray, y: np.ndarray, epochs: int
) -> dict[str, Bounds]:
    num_classes = task.probabilities.shape[1]
    model = kc.CredalEnsemble.from_backbone(
        task.build_backbone, num_classes, num_members=NUM_MEMBERS, **options
    )
    model.compile(keras.optimizers.Adam(LEARNING_RATE))
    model.fit(x, y, BATCH_SIZE, epochs, verbose=0)
    results = {label: predict_bounds(model, task)}
    if not options:
        results["one CreNet"] = predict_bounds(model.members[0], task)
    return results


def _run_plain(task: Task, x: np.ndarray, y: np.ndarray, epochs: int) -> dict[str, Bounds]:
    num_classes = task.probabilities.shape[1]
    members = [
        keras.Sequential([task.build_backbone(), keras.layers.Dense(num_classes)])
        for _ in range(NUM_MEMBERS)
    ]
    inputs = keras.Input(x.shape[1:])
    ensemble = keras.Model(inputs, [member(inputs) for member in members])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    optimizer = keras.optimizers.Adam(LEARNING_RATE)
    ensemble.compile(optimizer, [loss] * NUM_MEMBERS, steps_per_execution=100)
    ensemble.fit(x, [y] * NUM_MEMBERS, BATCH_SIZE, epochs, verbose=0)

    logits = np.float64(ensemble(task.x[:TEST_ROW_COUNT]))
    probabilities = softmax(logits, axis=-1)
    mean = probabilities.mean(axis=0)
    bounds = {
        "credal wrapper": (probabilities.min(axis=0), probabilities.max(axis=0), mean),
        "Student interval": (*compute_student_bounds(logits), mean),
    }
    training_logits = np.float64(members[0](x))
    for alpha in DECALIBRATION_ALPHAS:
        lower, upper = compute_decalibrated_bounds(logits[0], training_logits, y, alpha)
        bounds[f"decalibration, alpha={alpha}"] = lower, upper, probabilities[0]
    return bounds


def _run_classifier(task: Task, x: np.ndarray, y: np.ndarray, epochs: int) -> dict[str, Bounds]:
    head = keras.layers.Dense(task.probabilities.shape[1], "softmax")
    classifier = keras.Sequential([task.build_backbone(), head])
    optimizer = keras.optimizers.Adam(LEARNING_RATE)
    classifier.compile(optimizer, "sparse_categorical_crossentropy", steps_per_execution=100)
    classifier.fit(x, y, BATCH_SIZE, epochs, verbose=0)
    model = kc.from_classifier(classifier, x, y, verbose=0)
    return {"`from_classifier`": predict_bounds(model, task)}


def compute_log_odds(logits: np.ndarray) -> np.ndarray:
    log_probabilities = logits - logsumexp(logits, axis=-1, keepdims=True)
    return log_probabilities - np.log(-np.expm1(np.minimum(log_probabilities, -1e-15)))


def compute_student_bounds(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Student's prediction interval for each class's log-odds, over the members on axis 0."""
    log_odds = compute_log_odds(logits)
    quantile = stats.t.ppf((1 + LEVEL) / 2, len(logits) - 1) * np.sqrt(1 + 1 / len(logits))
    half_width = quantile * log_odds.std(axis=0, ddof=1)
    return expit(log_odds.mean(axis=0) - half_width), expit(log_odds.mean(axis=0) + half_width)


def compute_decalibrated_bounds(
    logits: np.ndarray, training_logits: np.ndarray, y: np.ndarray, alpha: float
) -> tuple[np.ndarray, np.ndarray]:
    """Shifts each class's logit both ways, until the mean relative likelihood falls to `alpha`."""
    num_classes = logits.shape[1]
    training_probabilities = softmax(training_logits, axis=1)
    frequencies = np.bincount(y, minlength=num_classes) / len(y)
    shifts = []
    for limit in (-30.0, 30.0):
        inside, outside = np.zeros(num_classes), np.full(num_classes, limit)
        for _ in range(16):
            middle = (inside + outside) / 2
            normalizers = np.log1p(training_probabilities * np.expm1(middle)).mean(axis=0)
            is_inside = frequencies * middle - normalizers >= np.log(alpha)
            inside = np.where(is_inside, middle, inside)
            outside = np.where(is_inside, outside, middle)
        shifts += list(np.diag(inside))
    probabilities = softmax(logits + np.array(shifts)[:, None], axis=-1)
    return probabilities.min(axis=0), probabilities.max(axis=0)


METHODS: dict[str, Method] = {
    "default": partial(_run_credal, "five members", {}),
    "classifier": _run_classifier,
    "plain": _run_plain,
    "no_dro": partial(_run_credal, "five members, `delta=1`", {"delta": 1.0}),
    "paper": partial(_run_credal, "the paper's preset", PAPER_OPTIONS),
}
