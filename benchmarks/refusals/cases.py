"""The cases: how a model is trained, and which of its inputs must then be familiar."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_breast_cancer
from sklearn.feature_extraction.text import TfidfVectorizer

from benchmarks.datasets import load_dataset

BATCH_SIZE = 64

type Rows = tuple[np.ndarray, np.ndarray]
type Loader = Callable[[Path | None, np.random.Generator], Rows]


class Case(NamedTuple):
    """`held_out` is like the population in use, and is halved for calibration and for testing."""

    fit_calls: list[dict[str, Any]]
    """The keyword arguments of each consecutive `fit`."""
    held_out: Rows
    protected: Rows | None = None
    """The rows that the limit applies to, if not the test half of `held_out`."""
    kind: Literal["clean", "subpopulation"] = "clean"


_load_dataset = cache(load_dataset)


def _shuffle_rows(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> Rows:
    order = rng.permutation(len(x))
    return x[order].astype("float32"), y[order].astype("int32")


def _take_rows(rows: Rows, index: slice | np.ndarray) -> Rows:
    return rows[0][index], rows[1][index]


def _standardize_columns(x: np.ndarray) -> np.ndarray:
    return (x - x.mean(axis=0)) / x.std(axis=0)


def load_table(directory: Path | None, rng: np.random.Generator) -> Rows:
    data = _load_dataset("letter", directory)
    return _shuffle_rows(_standardize_columns(data["x_train"]), data["y_train"], rng)


def load_images(directory: Path | None, rng: np.random.Generator) -> Rows:
    data = _load_dataset("mnist", directory)
    indices = rng.choice(len(data["x_train"]), 6000, replace=False)
    return _shuffle_rows(data["x_train"][indices, ..., None] / 255, data["y_train"][indices], rng)


@cache
def _vectorize_text(directory: Path | None) -> Rows:
    data = _load_dataset("clinc150", directory)
    is_used = data["y_train"] < 40
    x = TfidfVectorizer(max_features=300).fit_transform(data["x_train"][is_used])
    return x.toarray(), data["y_train"][is_used]


def load_text(directory: Path | None, rng: np.random.Generator) -> Rows:
    return _shuffle_rows(*_vectorize_text(directory), rng)


def make_windows(subject_count: int, stride: int, rng: np.random.Generator) -> Rows:
    """Simulates a recording of three channels for each subject, whose class sets its frequency."""
    labels = np.arange(subject_count) % 3
    shape = subject_count, 1, 3
    frequencies = (0.1 * 2**labels * rng.lognormal(0, 0.15, subject_count))[:, None, None]
    waves = np.sin(np.arange(400)[:, None] * frequencies + rng.uniform(0, 7, shape))
    series = waves * rng.lognormal(0, 0.25, shape) + rng.normal(0, 0.5, shape)
    series += rng.normal(0, 0.1, series.shape)
    starts = range(0, 400 - 96, stride)
    windows = np.concatenate([series[:, start : start + 96] for start in starts])
    return _shuffle_rows(windows, np.tile(labels, len(starts)), rng)


def load_sensor(directory: Path | None, rng: np.random.Generator) -> Rows:
    return make_windows(4000, 400, rng)


def _make_fit_call(rows: Rows, step_count: int = 100) -> dict[str, Any]:
    epochs = max(step_count * BATCH_SIZE // len(rows[0]), 1)
    return {"x": rows[0], "y": rows[1], "batch_size": BATCH_SIZE, "epochs": epochs}


def _add_noise(x: tf.Tensor, deviation: float = 0.1) -> tf.Tensor:
    return x + tf.random.normal(tf.shape(x), 0, deviation)


def _blur_images(x: tf.Tensor) -> tf.Tensor:
    return tf.nn.avg_pool2d(x, 3, 1, "SAME")


def make_augmented_case(
    load: Loader,
    augment: Callable[[tf.Tensor], tf.Tensor],
    has_validation: bool,
    directory: Path | None,
    rng: np.random.Generator,
) -> Case:
    rows = load(directory, rng)
    dataset = tf.data.Dataset.from_tensor_slices(_take_rows(rows, slice(1500))).batch(BATCH_SIZE)
    call = {"x": dataset.map(lambda x, y: (augment(x), y)), "epochs": 3, "shuffle": False}
    if has_validation:
        call |= {"validation_data": _take_rows(rows, slice(1500, 2000)), "validation_freq": 3}
    return Case([call], _take_rows(rows, slice(2000, 4000)))


def make_minority_case(
    load: Loader,
    transform: Callable[[np.ndarray, np.ndarray], np.ndarray],
    directory: Path | None,
    rng: np.random.Generator,
) -> Case:
    """`transform` takes inputs and a mask of the minority, which has 20 training rows."""
    x, y = load(directory, rng)
    is_minority = np.arange(len(x)) < 320
    is_minority[-1500:] = rng.random(1500) < 20 / len(x)
    rows = transform(x, is_minority).astype("float32"), y
    training = _shuffle_rows(*_take_rows(rows, slice(300, -1500)), rng)
    held_out, protected = (_take_rows(rows, part) for part in (slice(-1500, None), slice(300)))
    return Case([_make_fit_call(training)], held_out, protected, "subpopulation")


def _append_category(x: np.ndarray, is_minority: np.ndarray) -> np.ndarray:
    return np.c_[x, is_minority, ~is_minority]


def _append_sparse_column(x: np.ndarray, is_minority: np.ndarray) -> np.ndarray:
    return np.c_[x, is_minority * np.exp(1 + x[:, 0] / 2)]


def _shift_rows(x: np.ndarray, is_minority: np.ndarray) -> np.ndarray:
    shifted = x.copy()
    shifted[is_minority, ..., :3] += 6
    return shifted


def _invert_images(x: np.ndarray, is_minority: np.ndarray) -> np.ndarray:
    return np.where(is_minority[:, None, None, None], 1 - x, x)


def make_rare_class_case(load: Loader, directory: Path | None, rng: np.random.Generator) -> Case:
    rows = load(directory, rng)
    members = np.flatnonzero(rows[1] == rng.integers(rows[1].max() + 1))
    others = np.setdiff1d(np.arange(len(rows[1])), members)
    training = _take_rows(rows, rng.permutation(np.r_[members[:20], others[1200:]]))
    held_out, protected = _take_rows(rows, others[:1200]), _take_rows(rows, members[20:320])
    return Case([_make_fit_call(training)], held_out, protected, "subpopulation")


def make_visits_case(deviation: float, directory: Path | None, rng: np.random.Generator) -> Case:
    x, y = load_breast_cancer(return_X_y=True)
    x, y = _shuffle_rows(_standardize_columns(x), y, rng)
    patients = np.r_[np.repeat(np.arange(150), 10), np.arange(150, len(x))]
    visits = (x[patients] + rng.normal(0, deviation, x[patients].shape)).astype("float32")
    rows = visits, y[patients]
    return Case(
        [_make_fit_call(_take_rows(rows, slice(1500)))], _take_rows(rows, slice(1500, None))
    )


def make_overlap_case(directory: Path | None, rng: np.random.Generator) -> Case:
    return Case([_make_fit_call(make_windows(30, 6, rng))], make_windows(1000, 400, rng))


def make_repeat_case(load: Loader, directory: Path | None, rng: np.random.Generator) -> Case:
    rows = load(directory, rng)
    dataset = tf.data.Dataset.from_tensor_slices(_take_rows(rows, slice(300))).repeat()
    dataset = dataset.batch(BATCH_SIZE).map(lambda x, y: (_add_noise(x, 0.02), y))
    call = {"x": dataset, "steps_per_epoch": 60, "shuffle": False}
    return Case([call], _take_rows(rows, slice(300, 1800)))


def make_second_site_case(
    load: Loader,
    transform: Callable[[np.ndarray, np.ndarray], np.ndarray],
    directory: Path | None,
    rng: np.random.Generator,
) -> Case:
    """The first site must stay familiar after fine-tuning on the second."""
    x, y = _take_rows(load(directory, rng), slice(4000))
    is_second = (np.arange(4000) >= 1500) & (np.arange(4000) < 2700)
    rows = transform(x, is_second), y
    calls = [
        _make_fit_call(_take_rows(rows, slice(1500))),
        _make_fit_call(_take_rows(rows, is_second), step_count=20),
    ]
    return Case(calls, _take_rows(rows, slice(2700, None)))


CASES: dict[str, Callable[[Path | None, np.random.Generator], Case]] = {
    "image_noise": partial(make_augmented_case, load_images, _add_noise, False),
    "image_noise_validation": partial(make_augmented_case, load_images, _add_noise, True),
    "image_blur": partial(make_augmented_case, load_images, _blur_images, False),
    "image_blur_validation": partial(make_augmented_case, load_images, _blur_images, True),
    "sensor_noise": partial(make_augmented_case, load_sensor, _add_noise, False),
    "table_rare_category": partial(make_minority_case, load_table, _append_category),
    "table_sparse_column": partial(make_minority_case, load_table, _append_sparse_column),
    "table_cluster": partial(make_minority_case, load_table, _shift_rows),
    "image_cluster": partial(make_minority_case, load_images, _invert_images),
    "text_rare_class": partial(make_rare_class_case, load_text),
    "table_visits": partial(make_visits_case, 0.1),
    "sensor_overlap": make_overlap_case,
    "table_repeat_jitter": partial(make_repeat_case, load_table),
    "table_second_site": partial(make_second_site_case, load_table, _shift_rows),
    "sensor_second_site": partial(make_second_site_case, load_sensor, _shift_rows),
}
