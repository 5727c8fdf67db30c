"""Saving, loading and the first `predict` of one small network."""

import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path

import keras

import keras_credal as kc
from benchmarks.speed.models import build_classifier, build_mlp, make_blobs
from benchmarks.speed.timing import TableRows, format_speedup, measure_medians


def measure_all(args: Namespace) -> TableRows:
    x, y = make_blobs(1000, (64,))
    build_backbone = partial(build_mlp, 64, 128, 128)
    models = kc.CreNet(build_backbone(), 10), build_classifier(build_backbone)
    models[0].compile("adam")
    for model in models:
        model.fit(x, y, verbose=0)

    def reload_and_predict(model: keras.Model) -> None:
        with tempfile.TemporaryDirectory() as directory:
            model.save(path := Path(directory, "model.keras"))
            keras.saving.load_model(path).predict(x[:32], verbose=0)

    times = measure_medians(*(partial(reload_and_predict, x) for x in models), min_repeats=7)
    yield format_speedup("`save`, `load_model` and the first `predict`", "1 plain network", *times)
