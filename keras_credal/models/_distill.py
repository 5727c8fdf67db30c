"""Distils any credal model into one network."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_credal._backend import Tensor, Tree
from keras_credal._backend._workarounds import list_sublayers
from keras_credal._data._batches import (
    concatenate_batches,
    count_rows,
    iterate_batches,
    make_array_dataset,
)
from keras_credal._inference._feature_extractor import BackboneOutputs
from keras_credal._inference._prediction_layer import unflatten_positions
from keras_credal._tasks import Task
from keras_credal._training._callbacks import choose_steps_per_execution, with_progress_bar
from keras_credal._training._data_adapter import split_validation_data, validate_finite
from keras_credal._training._sampling import make_reservoir
from keras_credal.layers._intervals import split_intervals
from keras_credal.models._backbones import get_named_inputs
from keras_credal.models._crenet import CreNet
from keras_credal.models._model import CredalModel

_INITIAL_LEARNING_RATE = 5e-3
_FREE_MASS_WEIGHT = 0.15
_MIN_FREE_MASS = 1e-3
_MAX_PERTURBATION = 0.8
_INDEX_LAYERS = (
    *(keras.layers.Embedding, keras.layers.IntegerLookup, keras.layers.CategoryEncoding),
    *(keras.layers.Hashing, keras.layers.HashedCrossing),
)


@keras.saving.register_keras_serializable(package="keras_credal")
class DistilledCreNet(CreNet):
    """The result of `distill`. Its midpoints are trained to give the teacher's probabilities."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._prediction_layer.heads.has_point_estimate = True


def distill(
    teacher: CredalModel,
    backbone: keras.Model | Callable[[], keras.Model],
    x: Tree,
    *,
    optimizer: keras.Optimizer | str = "adam",
    noisy_copies: int = 2,
    **fit_options: Any,
) -> CreNet:
    """Trains one CreNet to reproduce a credal model's bounds and probabilities, without labels.

    Members agree on their training data, so the student also learns the teacher's bounds on noisy
    copies of it, where they disagree. All of these are held in memory.

    Args:
        teacher: A trained credal model.
        backbone: The student's backbone, with the teacher's inputs; or a function that builds one.
        x: In-distribution inputs, as arrays or a finite dataset. The student's OOD detector is
            fitted on them.
        optimizer: A Keras optimiser or its name. The default is Adam with a learning rate that
            decays from 0.005 along a cosine; any other keeps its own rate. Pass a lower rate to
            fine-tune a pretrained backbone.
        noisy_copies: Copies to add of each row. Only float inputs get noise.
        **fit_options: Passed to `fit`: `epochs`, `batch_size`, `callbacks` and so on.
            `validation_data` needs no labels, and `validation_split` holds rows out before noise
            is added.

    Returns:
        A distance-aware CreNet, not compiled, with the log of its training in `history`.
    """
    if not isinstance(teacher, CredalModel):
        raise TypeError(
            f"`teacher` must be a credal model. Received: {teacher!r}. See CredalWrapper."
        )
    student = DistilledCreNet(
        backbone if isinstance(backbone, keras.Layer) else backbone(),
        teacher.num_classes,
        class_names=teacher.class_names,
        multi_label=teacher.multi_label,
        normalize=False,  # The teacher's bounds keep the widths from collapsing.
        sharpen=False,
        allow_missing=teacher._prediction_layer.allow_missing,
    )
    if set(map(id, student.trainable_weights)) & set(map(id, teacher.weights)):
        raise ValueError(
            "The backbone shares weights with the teacher, which training would change."
        )
    for model in (teacher, student):
        model._feature_extractor.random_layers.validate_deterministic()
    teacher._adaptation.check_not_stale()
    x = _read_inputs(teacher, x)
    held_out = fit_options.get("validation_data")
    if (fraction := fit_options.pop("validation_split", 0)) and held_out is None:
        (x, *_), held_out = split_validation_data((x, None, None), teacher.input, fraction)
    batch_size = fit_options.pop("batch_size", None)
    inputs, targets = make_distillation_targets(teacher, x, noisy_copies)
    data = _match_inputs(inputs, teacher, student), targets
    batches = make_array_dataset(data, batch_size, fit_options.pop("shuffle", True))
    if held_out is not None:
        held_out = _read_inputs(teacher, held_out[0] if isinstance(held_out, tuple) else held_out)
        data = (
            _match_inputs(held_out, teacher, student),
            _compute_teacher_targets(teacher, held_out),
        )
        size = fit_options.pop("validation_batch_size", None) or batch_size
        held_out = fit_options["validation_data"] = make_array_dataset(data, size, False)

    network = keras.Model(student.input, student.head(student.backbone(student.input)))
    callbacks = fit_options.get("callbacks")
    training_pass = batches, fit_options.get("steps_per_epoch")
    validation_pass = held_out, fit_options.get("validation_steps")
    steps = choose_steps_per_execution(network, callbacks, training_pass, validation_pass)
    if optimizer == "adam":
        optimizer = keras.optimizers.Adam(_INITIAL_LEARNING_RATE)
        callbacks = [
            _make_cosine_decay(fit_options.get("epochs", 1)),
            *tree.flatten(callbacks or []),
        ]
    fit_options["callbacks"] = with_progress_bar(callbacks, fit_options.get("verbose", "auto"))
    network.compile(optimizer, _make_distillation_loss(teacher._task), steps_per_execution=steps)
    student.history = network.fit(batches, shuffle=False, **fit_options)

    lower, _, probabilities = np.moveaxis(targets[-count_rows(x) :], -2, 0)
    is_in_distribution = lower.max(axis=-1) > 0
    weights = (is_in_distribution | ~is_in_distribution.any()).astype("float32")
    reservoir = make_reservoir(student._prediction_layer)
    reservoir.add_batch(_match_inputs(x, teacher, student), probabilities.argmax(axis=-1), weights)
    student._adaptation.adapt(reservoir, has_labels=True)
    student._feature_extractor.schema.copy_columns(teacher._feature_extractor.schema)
    student._task.label_schema.copy_names(teacher._task.label_schema)
    return student


def _read_inputs(teacher: CredalModel, x: Tree) -> Tree:
    batches = iterate_batches(x, None, teacher._feature_extractor.specs)
    x = concatenate_batches(inputs for inputs, _, _ in batches)
    if not teacher._prediction_layer.allow_missing:
        validate_finite(x)
    return x


def make_distillation_targets(
    teacher: CredalModel, x: Tree, noisy_copies: int
) -> tuple[Tree, np.ndarray]:
    """Returns noisy copies of `x` followed by `x`, and their targets as `(..., 3, classes)`.

    The targets are the lower bounds, the upper bounds and the probabilities. Those of the copies
    have no OOD contamination, which the student's own detector adds.
    """
    rng = np.random.default_rng(0)
    has_floats = any(keras.backend.is_float_dtype(spec.dtype) for spec in teacher.inputs)
    has_indices = any(isinstance(layer, _INDEX_LAYERS) for layer in list_sublayers(teacher))
    copies = [
        _perturb_inputs(x, teacher.input, rng, has_indices)
        for _ in range(noisy_copies * has_floats)
    ]
    bounds = [_compute_teacher_targets(teacher, copy, uses_detector=False) for copy in copies]
    bounds.append(_compute_teacher_targets(teacher, x))
    return concatenate_batches([*copies, x]), np.concatenate(bounds)


def _compute_teacher_targets(
    teacher: CredalModel, x: Tree, uses_detector: bool = True
) -> np.ndarray:
    layer = teacher._prediction_layer

    def compute_targets(inputs: BackboneOutputs, mask: Tensor) -> Tensor:
        uncalibrated = layer.compute_uncalibrated(inputs)
        uncalibrated = uncalibrated if uses_detector else uncalibrated._replace(ood_scores=None)
        outputs = unflatten_positions(layer.compute_outputs(uncalibrated), inputs)
        return ops.stack([outputs[key] for key in ("lower", "upper", "probabilities")], axis=-2)

    key = "distill", uses_detector
    batches = (inputs for inputs, _, _ in iterate_batches(x, None, teacher.input))
    cache = teacher._function_cache
    return np.concatenate([cache.run_batch(key, compute_targets, batch) for batch in batches])


def _perturb_inputs(x: Tree, specs: Tree, rng: np.random.Generator, has_indices: bool) -> Tree:
    """Moves each row towards another row, or parallel to the line between two others.

    With `has_indices`, a column of whole numbers instead takes the other row's value at random.
    """
    row_count = count_rows(x)
    ends = rng.permutation(row_count)
    starts = np.where(rng.random(row_count) < 0.5, np.arange(row_count), rng.permutation(row_count))
    fractions = rng.uniform(0, _MAX_PERTURBATION, row_count).astype("float32")

    def perturb_array(array: np.ndarray, spec: keras.KerasTensor) -> np.ndarray:
        if not keras.backend.is_float_dtype(spec.dtype):
            return array
        array = array.astype("float32")
        steps = fractions.reshape(-1, *[1] * (array.ndim - 1))
        moved = array + steps * (array[ends] - array[starts])
        if not has_indices:
            return moved
        swapped = np.where(rng.random(array.shape) < steps, array[ends], array)
        return np.where((array == array.round()).all(axis=0), swapped, moved)

    return tree.map_structure(perturb_array, x, specs)


def _match_inputs(x: Tree, teacher: keras.Model, student: keras.Model) -> Tree:
    """Packs the teacher's inputs as the student's, by name if they have the same names."""
    named = dict(zip(get_named_inputs(teacher), tree.flatten(x), strict=True))
    names = get_named_inputs(student) if set(named) == set(get_named_inputs(student)) else named
    return tree.pack_sequence_as(student.input, [named[name] for name in names])


def _make_cosine_decay(epochs: int) -> keras.callbacks.Callback:
    """Multiplies the current learning rate, so that the user's callbacks can change it too."""

    def compute_factor(epoch: int) -> float:
        return 1 + math.cos(math.pi * max(epoch, 0) / epochs)

    return keras.callbacks.LearningRateScheduler(
        lambda epoch, rate: rate * compute_factor(epoch) / compute_factor(epoch - 1)
    )


def _make_distillation_loss(task: Task) -> Callable[[Tensor, Tensor], Tensor]:
    """Cross-entropy to each target, plus the squared error in the log of the free mass.

    Cross-entropy barely distinguishes widths of 0.001 and 0.01, which most confident rows have.
    """

    def compute_log_free_mass(bounds: Tensor) -> Tensor:
        free_mass = task.compute_free_mass(*ops.unstack(bounds, axis=-2)[:2])
        return ops.log(ops.relu(free_mass) + _MIN_FREE_MASS)

    def compute_loss(targets: Tensor, logits: Tensor) -> Tensor:
        low, high = split_intervals(logits)
        odds, half_widths = task.compute_log_odds((low + high) / 2), (high - low) / 2
        odds = ops.stack([odds - half_widths, odds + half_widths, odds], axis=-2)
        crossentropy = ops.sum(ops.softplus(odds) - targets * odds, axis=(-2, -1))
        error = compute_log_free_mass(ops.sigmoid(odds)) - compute_log_free_mass(targets)
        return crossentropy + _FREE_MASS_WEIGHT * ops.square(error)

    return compute_loss
