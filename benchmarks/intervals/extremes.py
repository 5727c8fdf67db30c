"""Measures the intervals for a fair coin and for 1,000 classes, and the time that they add."""

import time
from collections.abc import Iterator
from functools import partial

import keras
import numpy as np
from scipy.special import softmax

import keras_credal as kc
from benchmarks.intervals.methods import score_bounds
from benchmarks.quality.tasks import build_mlp
from benchmarks.tables import describe_environment, format_table

TEST_ROW_COUNT = 1000


def train_ensemble(
    x: np.ndarray, y: np.ndarray, batch_size: int, epochs: int, **options: bool
) -> kc.CredalEnsemble:
    backbone = partial(build_mlp, x.shape[1], 64, 64)
    model = kc.CredalEnsemble.from_backbone(backbone, int(y.max()) + 1, **options)
    model.compile("adam")
    model.fit(x, y, batch_size, epochs, verbose=0)
    return model


def sample_mixture(class_count: int, row_count: int, seed: int) -> tuple[np.ndarray, ...]:
    """Returns inputs, labels and true probabilities for Gaussian clusters in 32 dimensions."""
    rng = np.random.default_rng(seed)
    means = 0.9 * rng.standard_normal((class_count, 32))
    y = rng.integers(class_count, size=row_count)
    x = np.float32(means[y] + rng.standard_normal((row_count, 32)))
    logits = x[:TEST_ROW_COUNT] @ means.T - np.square(means).sum(axis=1) / 2
    return x, y, softmax(logits, axis=1)


def sample_coin(row_count: int, seed: int) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((row_count, 4), "float32")
    return x, rng.integers(2, size=row_count), np.full((TEST_ROW_COUNT, 2), 0.5)


def measure_intervals(x: np.ndarray, y: np.ndarray, truth: np.ndarray, epochs: int) -> list[float]:
    """Returns coverage and width over all classes, and for each row's most probable true class."""
    model = train_ensemble(x[TEST_ROW_COUNT:], y[TEST_ROW_COUNT:], 128, epochs)
    outputs = model.predict(x[:TEST_ROW_COUNT], verbose=0)
    bounds = outputs["lower"], outputs["upper"], outputs["probabilities"]
    select_top = partial(np.take_along_axis, indices=truth.argmax(axis=1)[:, None], axis=1)
    results = score_bounds(bounds, truth), score_bounds(map(select_top, bounds), select_top(truth))
    return [metrics[name] for metrics in results for name in ("coverage", "width")]


def measure_added_time() -> float:
    """Returns the ratio of `fit`'s time to that with `sharpen=False`, as the best of two each."""
    x, y, _ = sample_mixture(10, 20_000, 0)
    seconds: dict[bool, list[float]] = {True: [], False: []}
    for sharpen in (True, False, False, True):
        start = time.perf_counter()
        train_ensemble(x, y, 32, 10, sharpen=sharpen)
        seconds[sharpen].append(time.perf_counter() - start)
    return min(seconds[True]) / min(seconds[False])


def generate_rows() -> Iterator[list[str]]:
    cases = {
        "a fair coin, 40,000 rows": (partial(sample_coin, 41_000), 5, range(3)),
        "1,000 classes, 20,000 rows": (partial(sample_mixture, 1000, 21_000), 10, range(1)),
    }
    for name, (sample_task, epochs, seeds) in cases.items():
        results = []
        for seed in seeds:
            keras.utils.set_random_seed(seed)
            results.append(measure_intervals(*sample_task(seed), epochs))
        yield [name, *(f"{value:.3f}" for value in np.mean(results, axis=0))]


if __name__ == "__main__":
    header = ["Task", "Coverage", "Width", "Top class: coverage", "width"]
    print(describe_environment(), format_table(header, generate_rows()), sep="\n", flush=True)
    print(f"Added time of fit: {measure_added_time() - 1:.0%}")
