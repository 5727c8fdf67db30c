"""The tasks: known data, unknown data, a backbone and a training budget.

With `validation=True` a task uses no test row, and none of the classes that its test split leaves
out. Defaults are tuned on the validation splits, and never on the tasks in `HELD_OUT`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

import keras
import numpy as np
from keras import layers
from sklearn.feature_extraction.text import TfidfVectorizer

from benchmarks.quality.sources import Sources
from benchmarks.quality.splits import Split

BATCH_SIZE = 128


class Task(NamedTuple):
    split: Split
    build_backbone: Callable[[], keras.Model]
    epochs: int
    input_kind: Literal["raw", "table", "features"] = "raw"
    """Detectors also run directly on tabular inputs and on pretrained features."""
    head_weights: tuple[np.ndarray, np.ndarray] | None = None
    """The kernel and bias of the pretrained network's last layer, if fine-tuned on this task."""

    @property
    def num_classes(self) -> int:
        return int(self.split.y.max()) + 1


def build_cnn(shape: tuple[int, ...]) -> keras.Model:
    return keras.Sequential(
        [
            keras.Input(shape),
            layers.Conv2D(16, 3, strides=2, activation="relu"),
            layers.Conv2D(32, 3, strides=2, activation="relu"),
            layers.Flatten(),
            layers.Dense(128, activation="relu"),
        ]
    )


def build_mlp(input_dim: int, *widths: int) -> keras.Model:
    hidden = [layers.Dense(width, activation="relu") for width in widths]
    return keras.Sequential([keras.Input((input_dim,)), *hidden])


def build_dropout(input_dim: int) -> keras.Model:
    """Builds a backbone without a hidden layer, so that the head gets the full feature vector."""
    return keras.Sequential([keras.Input((input_dim,)), layers.Dropout(0.1)])


def rescale_images(images: np.ndarray) -> np.ndarray:
    return images.reshape(*images.shape[:3], -1).astype("float32") / 255


def _make_image_task(split: Split, epochs: int) -> Task:
    split = split.map_inputs(rescale_images)
    return Task(split, partial(build_cnn, split.x.shape[1:]), epochs)


def _make_feature_task(split: Split, epochs: int) -> Task:
    return Task(split, partial(build_mlp, split.x.shape[1], 256), epochs, "features")


def _select_split(split: Split, validation: bool, classes: Sequence[int]) -> Split:
    """Returns `split`, or with `validation` a validation split that also leaves out `classes`."""
    return split.to_validation().drop_classes(classes) if validation else split


def _encode_split(sources: Sources, name: str, encoder: str, split: Split) -> Split:
    features = sources.run_peer_cached(f"{name}_{encoder}", "encode", split.get_inputs(), encoder)
    return split.with_inputs(features)


def _load_grayscale_photographs(sources: Sources) -> np.ndarray:
    return sources.load_dataset("cifar10")["x_train"][:1000, 2:30, 2:30].mean(axis=-1)


def _load_tabular_task(
    name: str,
    unknown_classes: list[int],
    validation_classes: list[int],
    epochs: int,
    sources: Sources,
    validation: bool,
) -> Task:
    split = Split.from_dataset(sources.load_dataset(name), 10000, 3000)
    split = _select_split(split.drop_classes(unknown_classes), validation, validation_classes)
    mean = split.x.mean(axis=0)
    std = split.x.std(axis=0)
    split = split.map_inputs(lambda x: ((x - mean) / std).astype("float32"))
    return Task(split, partial(build_mlp, len(mean), 128, 128), epochs, "table")


def _load_cross_dataset_task(name: str, other: str, sources: Sources, validation: bool) -> Task:
    split = Split.from_dataset(sources.load_dataset(name), 6000, 2000)
    if validation:
        split = split.to_validation()
        transposed = split.x_test[:1000].swapaxes(1, 2)
        unknown = {"photographs": _load_grayscale_photographs(sources), "transposed": transposed}
    else:
        unknown = {key: sources.load_dataset(key)["x_test"][:1000] for key in (other, "notmnist")}
    return _make_image_task(split.with_unknown(**unknown), 6)


def _load_left_out_task(
    name: str,
    unknown_classes: list[int],
    validation_classes: list[int],
    sources: Sources,
    validation: bool,
) -> Task:
    split = Split.from_dataset(sources.load_dataset(name), 8000, 3000).drop_classes(unknown_classes)
    return _make_image_task(_select_split(split, validation, validation_classes), 6)


def _load_fashion_shoes(sources: Sources, validation: bool) -> Task:
    """Sneakers against ankle boots. Unknown: sandals and bags, or clothes in validation."""
    split = Split.from_dataset(sources.load_dataset("fashion_mnist"), 12000, 5000)
    if validation:
        split = split.drop_classes([5, 8]).to_validation().drop_classes(range(6))
    else:
        split = split.drop_classes([0, 1, 2, 3, 4, 6]).drop_classes([0, 2])
    return _make_image_task(split, 8)


def _load_breastmnist(sources: Sources, validation: bool) -> Task:
    split = Split.from_dataset(sources.load_dataset("breastmnist"), 546, 156)
    rng = np.random.default_rng(0)
    if validation:
        split = split.to_validation()
        shuffled = rng.permuted(split.x_test.reshape(-1, 28 * 28), axis=1).reshape(-1, 28, 28)
        unknown = {"photographs": _load_grayscale_photographs(sources), "shuffled": shuffled}
    else:
        retinas = sources.load_dataset("retinamnist")["x_test"].mean(axis=-1)
        unknown = {"retinamnist": retinas, "noise": rng.uniform(0, 255, (400, 28, 28))}
    return _make_image_task(split.with_unknown(**unknown), 40)


def _load_cifar10_split(sources: Sources, max_train_rows: int, max_test_rows: int) -> Split:
    unknown = sources.load_dataset("cifar100")["x_test"][:1000]
    split = Split.from_dataset(sources.load_dataset("cifar10"), max_train_rows, max_test_rows)
    return split.with_unknown(cifar100=unknown)


def _load_cifar10(sources: Sources, validation: bool) -> Task:
    split = _load_cifar10_split(sources, 5000, 2000)
    return _make_image_task(_select_split(split, validation, [4, 8]), 8)


def _load_cifar10_features(encoder: str, sources: Sources, validation: bool) -> Task:
    split = _encode_split(sources, "cifar10", encoder, _load_cifar10_split(sources, 3000, 1000))
    task = _make_feature_task(_select_split(split, validation, [4, 8]), 10)
    if encoder == "resnet50":
        return task._replace(build_backbone=partial(build_dropout, 2048))
    return task


def _load_cifar10_finetuned(sources: Sources, validation: bool) -> Task:
    split = _select_split(_load_cifar10_split(sources, 6000, 2000), validation, [4, 8])
    name = f"cifar10_finetuned_{'validation' if validation else 'test'}"
    outputs = sources.run_peer_cached(name, "finetune", split.get_inputs() | {"y": split.y})
    task = _make_feature_task(split.with_inputs(outputs), 5)
    return task._replace(head_weights=(outputs["kernel"], outputs["bias"]))


def _load_cifar100_features(
    encoder: str, num_classes: int, sources: Sources, validation: bool
) -> Task:
    split = Split.from_dataset(sources.load_dataset("cifar100_classes"), 6000, 2000)
    split = split.drop_classes(range(num_classes, 100)).drop_classes(range(0, num_classes, 4))
    split = _encode_split(sources, "cifar100", encoder, split)
    return _make_feature_task(_select_split(split, validation, range(0, num_classes, 5)), 15)


def _load_clinc150_split(sources: Sources) -> Split:
    data = sources.load_dataset("clinc150")
    return Split.from_dataset(data, 7500, 2000).with_unknown(out_of_scope=data["x_oos_test"])


def _load_clinc150(sources: Sources, validation: bool) -> Task:
    split = _select_split(_load_clinc150_split(sources), validation, range(0, 150, 5))
    vectorizer = TfidfVectorizer(max_features=1000, dtype=np.float32).fit(split.x)
    split = split.map_inputs(lambda x: vectorizer.transform(x).toarray())
    return Task(split, partial(build_mlp, 1000, 128), 12)


def _load_clinc150_minilm(sources: Sources, validation: bool) -> Task:
    split = _encode_split(sources, "clinc150", "minilm", _load_clinc150_split(sources))
    return _make_feature_task(_select_split(split, validation, range(0, 150, 5)), 12)


def _load_banking77_minilm(sources: Sources, validation: bool) -> Task:
    split = Split.from_dataset(sources.load_dataset("banking77"), 7500, 3080).drop_classes(
        range(0, 77, 4)
    )
    split = _encode_split(sources, "banking77", "minilm", split)
    return _make_feature_task(_select_split(split, validation, range(0, 77, 5)), 15)


TASKS: dict[str, Callable[[Sources, bool], Task]] = {
    "letter": partial(_load_tabular_task, "letter", [20, 21, 22, 23, 24, 25], [1, 6, 11, 16], 25),
    "satellite": partial(_load_tabular_task, "satellite", [1, 3], [2], 20),
    "shuttle": partial(_load_tabular_task, "shuttle", [1, 3, 5, 6], [2], 8),
    "vehicle": partial(_load_tabular_task, "vehicle", [3], [0], 60),
    "breastmnist": _load_breastmnist,
    "mnist": partial(_load_cross_dataset_task, "mnist", "fashion_mnist"),
    "fashion_mnist": partial(_load_cross_dataset_task, "fashion_mnist", "mnist"),
    "mnist_classes": partial(_load_left_out_task, "mnist", [2, 5, 9], [2, 5]),
    "fashion_classes": partial(_load_left_out_task, "fashion_mnist", [3, 6, 9], [2, 4]),
    "fashion_shoes": _load_fashion_shoes,
    "cifar10": _load_cifar10,
    "clinc150": _load_clinc150,
    "clinc150_minilm": _load_clinc150_minilm,
    "banking77_minilm": _load_banking77_minilm,
    "cifar10_resnet18": partial(_load_cifar10_features, "resnet18"),
    "cifar100_resnet18": partial(_load_cifar100_features, "resnet18", 100),
    "cifar10_dinov2": partial(_load_cifar10_features, "dinov2"),
    "cifar100_dinov2": partial(_load_cifar100_features, "dinov2", 60),
    "cifar10_resnet50": partial(_load_cifar10_features, "resnet50"),
    "cifar10_finetuned": _load_cifar10_finetuned,
}
HELD_OUT = (
    "mnist_classes",
    "fashion_shoes",
    "cifar10_resnet18",
    "cifar100_dinov2",
    "cifar10_finetuned",
)
