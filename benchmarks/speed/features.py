"""Each feature on 5,000 and on 50,000 rows, relative to `predict` on the same rows."""

import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path

import keras
import numpy as np

import keras_credal as kc
from benchmarks.speed.models import build_mlp, make_blobs
from benchmarks.speed.timing import Job, TableRows, format_duration, measure_medians

HEADER = ["call", "5,000 rows", "50,000 rows", "growth", "multiple of `predict`"]
ROW_COUNTS = 5000, 50_000
INPUT_WIDTH = 32


def _train_model(x: np.ndarray, y: np.ndarray, num_classes: int) -> kc.CredalEnsemble:
    backbone = partial(build_mlp, INPUT_WIDTH, 128)
    model = kc.CredalEnsemble.from_backbone(backbone, num_classes, multi_label=y.ndim > 1)
    model.compile(keras.optimizers.Adam(0.01))
    model.fit(x, y, 128, 10, verbose=0)
    return model


def _make_jobs(model: kc.CredalModel, x: np.ndarray, y: np.ndarray, path: Path) -> dict[str, Job]:
    calibrate = partial(model.calibrate, x, verbose=0)
    indices = np.arange(len(x))
    jobs = {
        "`predict`": partial(model.predict, x, verbose=0),
        "`explain_ood`, a tenth of the rows": partial(model.explain_ood, x[: len(x) // 10]),
        "`calibrate`": partial(calibrate, y),
        "with `groups` and `strata`": partial(
            calibrate, y, groups=indices // 5, strata=indices // 5 % 3
        ),
        "`evaluate` and its HTML report": lambda: kc.evaluate(model, x, y, verbose=False).save(
            path
        ),
    }
    if y.ndim == 1:
        votes = np.eye(model.num_classes, dtype="float32")[y] * 0.9 + 0.1 / model.num_classes
        jobs["with `max_error`"] = partial(calibrate, y, max_error=0.5)
        jobs["`distribution_coverage`"] = partial(calibrate, votes, distribution_coverage=0.9)
    return jobs


def measure_all(args: Namespace) -> TableRows:
    for num_classes, is_multi_label in [(10, False), (200, False), (200, True)]:
        x, y = make_blobs(sum(ROW_COUNTS), (INPUT_WIDTH,), num_classes)
        x, y = 2 * x, np.eye(num_classes, dtype="uint8")[y] if is_multi_label else y
        (x_train, x), (y_train, y) = (np.split(a, ROW_COUNTS[:1]) for a in (x, y))
        model = _train_model(x_train, y_train, num_classes)
        extended = _train_model(x_train, y_train, num_classes)
        times = []
        with tempfile.TemporaryDirectory() as directory:
            for count in ROW_COUNTS:
                jobs = _make_jobs(model, x[:count], y[:count], Path(directory, "report.html"))
                adapt = partial(extended.adapt, x[:count], y[:count], verbose=0)
                jobs |= {"`adapt`": adapt, "`adapt(extend=True)`": partial(adapt, extend=True)}
                times.append(
                    measure_medians(
                        *jobs.values(), min_repeats=1 if times else 3, warm_up=not times
                    )
                )
        name = f"{num_classes} {'labels' if is_multi_label else 'classes'}"
        for call, small, large in zip(jobs, *times, strict=True):
            ratios = (f"{x:.1f}x" for x in (large / small, large / times[1][0]))
            yield [f"{name}: {call}", format_duration(small), format_duration(large), *ratios]
