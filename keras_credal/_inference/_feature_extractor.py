"""The users' layers as one model, and its outputs."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops, tree

from keras_credal._backend import Tensor, Tree, to_numpy
from keras_credal._data._batches import iterate_batches
from keras_credal._data._inputs import InputSchema, convert_string_arrays, order_inputs_by_name
from keras_credal._data._weights import make_float_mask
from keras_credal._inference._random_layers import RandomLayerCheck
from keras_credal.layers._intervals import Float32Layer

_MAX_FINITE_INPUT = 1e30
"""A larger input is a fill value or corrupt. Nanosecond timestamps stay far below it."""


class BackboneOutputs(NamedTuple):
    """The input of the prediction layer.

    It includes the model's inputs because features can hide invalid values: a fused ReLU maps NaN
    to 0, and tanh or int8 saturation maps a huge input to an ordinary value.
    """

    features: list[Tensor]
    """Each member's, `(batch, ..., width)`, followed by any for the OOD detector or the heads."""
    member_inputs: list[Tensor]
    """The members' continuous inputs, as opposed to tokens or strings."""
    raw_inputs: list[Tensor]
    """The shared model's continuous inputs, if there is one."""

    def cast_to_float32(self) -> BackboneOutputs:
        # Some layers, such as `TextVectorization`, declare floats and return integers.
        return BackboneOutputs(*([ops.cast(x, "float32") for x in part] for part in self))

    def flatten_features(self) -> list[Tensor]:
        """Returns the features as `(rows, width)`, with a row for each example, step or pixel."""
        return [x if x.ndim == 2 else ops.reshape(x, (-1, x.shape[-1])) for x in self.features]

    def mask_non_finite(self, is_valid: Tensor) -> Tensor:
        """Takes `(rows, 1)` floats. Returns `(rows,)`, with 0 where an input is not finite."""
        flags = []
        for x in (*self.member_inputs, *self.raw_inputs):
            flag = ops.cast(ops.abs(x) < _MAX_FINITE_INPUT, "float32")  # `max` could drop a NaN.
            flag = ops.min(flag, tuple(range(1, x.ndim)), x.ndim == 2) if x.ndim > 1 else flag
            flags.append(ops.reshape(flag, (-1, 1)))
        if not flags:
            return flatten_positions(is_valid)
        flag = functools.reduce(ops.minimum, flags)
        if axis_count := self.features[0].ndim - 2:
            flag = ops.reshape(flag, (-1, *[1] * axis_count))
            flag = ops.reshape(flag + ops.zeros_like(self.features[0][..., 0]), (-1, 1))
        return flatten_positions(is_valid * flag)


def flatten_positions(x: Tensor) -> Tensor:
    """Reshapes one value for each example, step or pixel to `(rows,)`."""
    return x if x.ndim == 1 else ops.reshape(x, (-1,))


class PrecomputedInputs(NamedTuple):
    """Inputs, together with a frozen shared model's outputs for them."""

    inputs: Tree
    shared_outputs: list[Tensor]


class FeatureExtractor:
    """Maps a model's inputs to its `BackboneOutputs`.

    Attributes:
        inputs: The symbolic inputs, in their structure.
        outputs: The symbolic outputs.
        shared: The model that runs before the members, if they use all of its outputs.
        shared_outputs: Its symbolic outputs.
        label_shape: The batch size, or `None`, followed by the axes of steps or pixels.
        schema: The inputs' specifications, with the data frame columns of each.
        random_layers: Checks that inference is deterministic.
    """

    def __init__(
        self,
        inputs: Tree,
        outputs: BackboneOutputs,
        shared: keras.Model | None = None,
        shared_outputs: Sequence[keras.KerasTensor] = (),
    ) -> None:
        self.inputs = inputs
        self.outputs = outputs
        self.shared = shared
        self.shared_outputs = list(shared_outputs)
        self.label_shape = tuple(outputs.features[0].shape[:-1])
        self.schema = InputSchema(inputs)
        mask = _PositionMask()(outputs.features[0])
        self.model = keras.Model(inputs, [*tree.flatten(outputs), mask])
        self.random_layers = RandomLayerCheck(self.model, inputs)

    @property
    def specs(self) -> Tree:
        return self.schema.specs

    def __call__(
        self, x: Tree, training: bool = False, mask: Tree = None
    ) -> tuple[BackboneOutputs, Tensor]:
        """Returns the outputs in float32, and the Keras mask as floats of shape `label_shape`."""
        if isinstance(x, PrecomputedInputs):
            symbols = tree.flatten([self.inputs, self.shared_outputs])
            values = dict(zip(map(id, symbols), tree.flatten(x), strict=True))
            *tensors, mask = self._member_model(list(x.shared_outputs), training=training)
            tensors += [values[id(symbol)] for symbol in tree.flatten(self.outputs[1:])]
        else:
            x = order_inputs_by_name(x, self.specs)
            *tensors, mask = self.model(x, training=training, mask=mask)
        return tree.pack_sequence_as(self.outputs, tensors).cast_to_float32(), mask

    @functools.cached_property
    def _member_model(self) -> keras.Model:
        return keras.Model(self.shared_outputs, [*self.outputs.features, self.model.outputs[-1]])

    def compute_position_mask(self, x: Tree) -> np.ndarray:
        """Returns whether each step or pixel of `x` is unmasked."""
        batches = (convert_string_arrays(x) for x, _, _ in iterate_batches(x, None, self.specs))
        return np.concatenate([to_numpy(self(batch)[1]) > 0 for batch in batches])


class _PositionMask(Float32Layer):
    def call(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        return make_float_mask(mask, features[..., 0])

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return input_shape[:-1]

    def compute_mask(self, features: Tensor, previous_mask: Tensor | None) -> None:
        return None
