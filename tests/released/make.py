"""Saves one small model of each type, and its outputs, in the current format version.

Run `uv run python -m tests.released.make` once per format. Never modify a released format.
"""

from pathlib import Path

import keras
import numpy as np

import keras_credal as kc
from keras_credal.models._base_model import FORMAT_VERSION
from tests.helpers import build_mlp, build_sequential, make_blobs

keras.utils.set_random_seed(0)
x, y = make_blobs(320, spread=2)
output_directory = Path(__file__).with_name(f"format{FORMAT_VERSION}")
output_directory.mkdir()


def train_model(model, **options):
    model.compile(keras.optimizers.Adam(0.01), **options)
    model.fit(x, y, epochs=4, verbose=0)
    return model


def train_classifier():
    model = build_sequential((6,), keras.layers.Dense(3, "softmax"))
    return train_model(model, loss="sparse_categorical_crossentropy")


shared = build_sequential((6,), keras.layers.Dense(6))
ensemble = kc.CredalEnsemble.from_backbone(build_mlp, 3, num_members=2, shared=shared)
models = {
    "crenet": train_model(kc.CreNet(build_mlp(), 3, delta=0.7, normalize="batch")),
    "ensemble": train_model(ensemble, metrics=["accuracy", kc.metrics.MeanUncertainty()]),
    "wrapper": kc.CredalWrapper([train_classifier(), train_classifier()]),
    "credro": train_model(kc.CreDRO.from_backbone(build_mlp, 3, num_members=2)),
    "student": kc.distill(ensemble, build_mlp(), x, epochs=20, verbose=0),
    "from_classifier": kc.from_classifier(train_classifier(), x, y, class_names=["a", "b", "c"]),
    "low_rank": train_model(kc.CreNet(build_mlp(), 3, width_rank=2)),
    "sequential": train_model(
        build_sequential((6,), kc.layers.IntervalDense(3), kc.layers.IntervalSoftmax()),
        loss=kc.losses.CredalCrossentropy(),
        metrics=[kc.metrics.MaximinAccuracy()],
    ),
}
calibration_options = {
    "ensemble": {"per_class": True},
    "crenet": {"costs": [[0, 1, 1], [5, 0, 1], [2, 2, 0]], "referral_cost": 0.5},
    "credro": {"max_error": 0.2},
}
test_inputs = make_blobs(24, seed=2, spread=2)[0] * np.float32(np.geomspace(1, 8, 24))[:, None]
models["wrapper"].adapt(x, y)
for model_name, model in models.items():
    if model_name != "sequential":
        model.calibrate(
            *make_blobs(400, seed=1, spread=2), **calibration_options.get(model_name, {})
        )
    outputs = model.predict(test_inputs, verbose=0)
    model.save(output_directory / f"{model_name}.keras")
    outputs = {"intervals": outputs} if model_name == "sequential" else outputs
    np.savez(output_directory / f"{model_name}.npz", x=test_inputs, **outputs)

# A model loaded from format 1 retains legacy components when saved in this format.
migrated = keras.saving.load_model(output_directory.with_name("format1") / "ensemble.keras")
migrated.save(output_directory / "migrated.keras")
np.savez(
    output_directory / "migrated.npz", x=test_inputs, **migrated.predict(test_inputs, verbose=0)
)


def build_cnn():
    convolution = keras.layers.Conv2D(2, 3, strides=3, activation="relu")
    return keras.Sequential([keras.Input((12, 12, 1)), convolution, keras.layers.Flatten()])


# Images have every OOD signal, and the first member has no detector.
images = np.tile(x, 24).reshape(-1, 12, 12, 1)
members = [kc.CreNet(build_cnn(), 3, distance_aware=index > 0) for index in range(3)]
model = kc.CredalEnsemble(members, aggregation="union")
model.compile("sgd")
model.fit(images[:200], y[:200], verbose=0)
model.calibrate(images[200:], y[200:]).save(output_directory / "images.keras")
test_images = np.tile(test_inputs, 24).reshape(-1, 12, 12, 1)
np.savez(output_directory / "images.npz", x=test_images, **model.predict(test_images, verbose=0))
