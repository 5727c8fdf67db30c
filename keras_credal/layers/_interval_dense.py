"""The interval head."""

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from typing import Any, Literal

import keras
import numpy as np
from keras import ops

from keras_credal._backend import ExportTarget, Tensor
from keras_credal._backend._distribute import sum_replicas
from keras_credal._data._weights import make_float_mask
from keras_credal.layers._compiled_metrics import validate_compiled_metrics
from keras_credal.layers._interval_kinds import mark_intervals
from keras_credal.layers._intervals import Float32Layer
from keras_credal.layers._logit_maps import LogitMaps, apply_logit_maps
from keras_credal.ops._softmax import compute_softplus

_MIN_BATCH_SIZE = 64  # The statistics of smaller batches are blended with the moving averages.
_SCALE_MULTIPLIER = (
    4.0  # Normalisation fixes the magnitude of logits, so `scale` must learn faster.
)
_WIDTH_OFFSET = -1.0
_WEIGHT_OPTIONS = ("initializer", "regularizer", "constraint")

type MomentFunction = Callable[[Tensor], Tensor]
"""Maps the rows' weights to the `(heads, 2, 2 * units)` moments of the kernels' outputs."""


@keras.saving.register_keras_serializable(package="keras_credal")
class IntervalDense(Float32Layer):
    """Maps features `(..., features)` to logit intervals `(..., 2, units)`, in float32.

    One linear map gives a midpoint and, through softplus, a half-width for each class.

    Args:
        units: Number of classes, at least two.
        normalize: `True` centres the half-widths, so that intervals cannot collapse, and divides
            each half by `sqrt(1 + mean square)`, pooled over the classes. Only midpoints then get
            a scale and a bias. It is stable for small batches and rare classes. `"batch"` is the
            paper's batch normalisation of all `2 * units` numbers. `False` is a plain affine
            map, whose intervals shrink to points under the credal loss.
        width_rank: The number of linear functions of the features that the half-widths depend on.
            With many classes, a low one nearly halves the weights. By default it is not limited.
        use_bias: As in `keras.layers.Dense`, like the initialiser, regulariser and constraint
            arguments. The bias is added after normalising.

    Example:
        >>> IntervalDense(10)(keras.Input((64,))).shape
        (None, 2, 10)

    References:
        Wang et al., "Credal Deep Ensembles for Uncertainty Quantification", NeurIPS 2024.
    """

    def __init__(
        self,
        units: int,
        *,
        normalize: bool | Literal["batch"] = True,
        width_rank: int | None = None,
        use_bias: bool = True,
        kernel_initializer: str | keras.Initializer = "glorot_uniform",
        bias_initializer: str | keras.Initializer = "zeros",
        kernel_regularizer: str | keras.Regularizer | None = None,
        bias_regularizer: str | keras.Regularizer | None = None,
        activity_regularizer: str | keras.Regularizer | None = None,
        kernel_constraint: str | keras.constraints.Constraint | None = None,
        bias_constraint: str | keras.constraints.Constraint | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(activity_regularizer=activity_regularizer, **kwargs)
        self.units = validate_num_classes(units)
        if normalize not in (True, False, "batch"):
            raise ValueError(
                f'`normalize` must be True, False or "batch". Received: {normalize!r}.'
            )
        self.normalize = normalize if normalize == "batch" else bool(normalize)
        if width_rank is not None and (not isinstance(width_rank, Integral) or width_rank < 1):
            raise ValueError(
                f"`width_rank` must be a positive integer or None. Received: {width_rank!r}."
            )
        self.width_rank = width_rank and int(width_rank)
        self.use_bias = use_bias
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.bias_initializer = keras.initializers.get(bias_initializer)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)
        self.bias_regularizer = keras.regularizers.get(bias_regularizer)
        self.kernel_constraint = keras.constraints.get(kernel_constraint)
        self.bias_constraint = keras.constraints.get(bias_constraint)

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        def add_configured_weight(name: str, shape: tuple[int | None, ...]) -> keras.Variable:
            kind = "bias" if name == "bias" else "kernel"
            options = {option: getattr(self, f"{kind}_{option}") for option in _WEIGHT_OPTIONS}
            return self.add_weight(name=name, shape=shape, **options)

        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: input_shape[-1]})
        column_count = self.units * (1 if self.width_rank else 2)
        self.kernel = add_configured_weight("kernel", (input_shape[-1], column_count))
        if rank := self.width_rank:
            self.width_basis = add_configured_weight("width_basis", (input_shape[-1], rank))
            self.width_kernel = self.add_weight(
                name="width_kernel", shape=(rank, self.units), initializer="lecun_uniform"
            )
        bias_shape = (self.units if self.normalize is True else 2 * self.units,)
        self.bias = add_configured_weight("bias", bias_shape) if self.use_bias else None
        if self.normalize:
            self.scale = self.add_weight(name="scale", shape=bias_shape, initializer="zeros")
            self.moments = self.add_state("moments", (2, 2 * self.units))
            self.steps = self.add_state("steps", ())

    def call(self, inputs: Tensor, training: bool = False, mask: Tensor | None = None) -> Tensor:
        validate_compiled_metrics(self.units)
        sample_mask = ops.reshape(make_float_mask(mask, inputs[..., 0]), (-1,))
        features = ops.reshape(inputs, (-1, inputs.shape[-1]))
        midpoints, half_widths = compute_interval_logits([self], [features], training, sample_mask)
        logits = ops.stack([midpoints - half_widths, midpoints + half_widths], axis=-2)
        logits = ops.reshape(logits, (*ops.shape(inputs)[:-1], 2, self.units))
        return mark_intervals(logits, are_logits=True)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (*input_shape[:-1], 2, self.units)

    def get_config(self) -> dict[str, object]:
        names = ("units", "normalize", "width_rank", "use_bias")
        config = {name: getattr(self, name) for name in names}
        for name in (f"{x}_{option}" for x in ("kernel", "bias") for option in _WEIGHT_OPTIONS):
            config[name] = keras.saving.serialize_keras_object(getattr(self, name))
        return super().get_config() | config


def validate_num_classes(num_classes: int) -> int:
    if not isinstance(num_classes, Integral) or int(num_classes) < 2:
        raise ValueError(
            f"A credal set needs at least two classes. Received: {num_classes!r}. For binary "
            "labels, use 2."
        )
    return int(num_classes)


def compute_interval_logits(
    heads: Sequence[IntervalDense],
    features: Sequence[Tensor],
    training: bool = False,
    sample_mask: Tensor | None = None,
    target: ExportTarget = ExportTarget.NONE,
) -> tuple[Tensor, Tensor]:
    """Runs several heads as one stacked computation, with about the op count of one.

    Args:
        heads: Built layers with equal `units`.
        features: For each head, `(rows, features)`.
        training: Whether to normalise with batch statistics and update the moving ones.
        sample_mask: `(rows,)` floats, 1 for the rows in those statistics. Required in training.
        target: An export folds the normalisation into the kernels, and ignores `training`.

    Returns:
        Midpoints and non-negative half-widths, each `(heads, rows, units)`.
    """
    if training and sample_mask is None:
        raise ValueError("`training=True` requires a `sample_mask`. Received: None.")
    sample_mask = sample_mask if training else None
    pairs = list(zip(heads, features, strict=True))
    if target is not ExportTarget.NONE:
        return apply_logit_maps([fold_normalization(head) for head in heads], features)
    if len({(x.normalize, x.use_bias, x.trainable, x.width_rank) for x in heads}) == 1:
        midpoints, raw_widths = _apply_heads(pairs, sample_mask)
    else:
        outputs = [_apply_heads([pair], sample_mask) for pair in pairs]
        midpoints, raw_widths = map(ops.concatenate, zip(*outputs, strict=True))
    # Keras's has a cheaper gradient, but does not convert to TFLite.
    return midpoints, (ops.softplus if training else compute_softplus)(raw_widths)


def _apply_heads(
    pairs: Sequence[tuple[IntervalDense, Tensor]], sample_mask: Tensor | None
) -> list[Tensor]:
    """Returns midpoints and pre-softplus half-widths, for heads with the same configuration."""
    heads = [head for head, _ in pairs]
    sample_mask = sample_mask if heads[0].trainable else None
    products = ops.stack([ops.matmul(x, head.kernel) for head, x in pairs])
    if not heads[0].width_rank:
        gain, offset = _compute_affine(heads, partial(_compute_moments, products), sample_mask)
        products = products * gain if heads[0].normalize else products
        return ops.split(products + offset, 2, axis=-1)
    projections = ops.stack([ops.matmul(x, head.width_basis) for head, x in pairs])
    kernels = _stack_weights(heads, "width_kernel")

    def compute_moments(weights: Tensor) -> Tensor:
        """Those of the half-widths follow from the projections', which are much smaller."""
        weighted = projections * weights[:, None]
        means = ops.sum(weighted, axis=1, keepdims=True) @ kernels
        squares = kernels * (ops.swapaxes(weighted, 1, 2) @ projections @ kernels)
        moments = ops.concatenate([means, ops.sum(squares, axis=1, keepdims=True)], axis=1)
        return ops.concatenate([_compute_moments(products, weights), moments], axis=-1)

    affine = _compute_affine(heads, compute_moments, sample_mask)
    gains, offsets = (ops.split(x, 2, axis=-1) for x in affine)
    return [products * gains[0] + offsets[0], projections @ (kernels * gains[1]) + offsets[1]]


def fold_normalization(head: IntervalDense) -> LogitMaps:
    """Returns the maps that give the same logits as `head` in inference."""
    gain, offset = _compute_affine([head], None, None)
    gains, biases = (ops.split(x[0, 0], 2) for x in (gain, offset))
    kernels = (head.kernel, head.width_kernel) if head.width_rank else ops.split(head.kernel, 2, 1)
    basis = head.width_basis.value if head.width_rank else None
    return LogitMaps(kernels[0] * gains[0], biases[0], kernels[1] * gains[1], biases[1], basis)


def _stack_weights(heads: Sequence[IntervalDense], name: str) -> Tensor:
    return ops.stack([getattr(head, name).value for head in heads])


def _compute_affine(
    heads: Sequence[IntervalDense],
    compute_moments: MomentFunction | None,
    sample_mask: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Folds normalisation, scale and bias into a gain and an offset, `(heads, 1, 2 * units)`.

    With a `sample_mask`, uses the batch statistics of `compute_moments`.
    """
    head = heads[0]
    ones = np.ones((len(heads), 1, head.units * (1 if head.normalize is True else 2)), "float32")
    has_bias = head.use_bias
    bias = ops.expand_dims(_stack_weights(heads, "bias"), 1) if has_bias else ops.zeros(ones.shape)
    if not head.normalize:
        return ones, bias
    scale = ops.expand_dims(_stack_weights(heads, "scale"), 1)
    scale = 1 + scale * (_SCALE_MULTIPLIER if head.normalize is True else 1)
    moments = _stack_weights(heads, "moments")
    if compute_moments is not None and sample_mask is not None:
        moments = _update_moments(heads, compute_moments, sample_mask, moments)
    mean, mean_square = ops.split(moments, 2, axis=1)
    if head.normalize == "batch":
        gain = ops.rsqrt(ops.relu(mean_square - mean * mean) + 1e-3)
    else:
        scale = ops.concatenate([scale, ones], axis=-1)
        bias = ops.concatenate([bias, _WIDTH_OFFSET * ones], axis=-1)
        # Midpoints are not centred, because their mean encodes the class prior.
        mean = mean * np.repeat(np.array([0, 1], "float32"), head.units)
        variance = ops.reshape(ops.relu(mean_square - mean * mean), (len(heads), 1, 2, -1))
        # Adding 1 keeps the gain at most 1. With a larger gain, a network on sparse inputs fits
        # the training set through its random initial weights, and test accuracy drops.
        pooled = ops.mean(variance, axis=-1, keepdims=True) + np.ones(variance.shape, "float32")
        gain = ops.reshape(ops.rsqrt(pooled), mean.shape)
    return gain * scale, bias - mean * (gain * scale)


@ops.custom_gradient
def _compute_moments(x: Tensor, weights: Tensor) -> tuple[Tensor, Callable[..., Tensor]]:
    """Returns `(heads, 2, units)` moments. The automatic gradient has two slow outer products."""

    def compute_gradient(*args: Tensor, upstream: Tensor = None) -> tuple[Tensor, Tensor]:
        mean_grad, square_grad = ops.split(args[0] if upstream is None else upstream, 2, axis=1)
        return (x * (2 * square_grad) + mean_grad) * weights[:, None], ops.zeros_like(weights)

    tiled = ops.tile(ops.reshape(weights, (1, 1, -1)), (x.shape[0], 1, 1))
    return ops.concatenate([tiled @ x, tiled @ ops.square(x)], axis=1), compute_gradient


def _update_moments(
    heads: Sequence[IntervalDense],
    compute_moments: MomentFunction,
    sample_mask: Tensor,
    moving: Tensor,
) -> Tensor:
    """Updates the moving first and second moments, and returns those to normalise with."""
    row_count = sum_replicas(ops.sum(sample_mask))
    current = sum_replicas(compute_moments(sample_mask / ops.maximum(row_count, 1)))
    steps = _stack_weights(heads, "steps")
    # The rate decays slowly from 1, to track the large weight updates early in training.
    rate = ops.maximum(4 / (steps + 4), ops.clip(row_count / 1280, 0.01, 0.1)) * ops.sign(row_count)
    moving = ops.stop_gradient(moving + ops.reshape(rate, (-1, 1, 1)) * (current - moving))
    for head, moments, step in zip(heads, ops.unstack(moving), ops.unstack(steps + 1), strict=True):
        head.moments.assign(moments)
        head.steps.assign(step)
    # Its own statistics map a single row to zeros, and make a small batch predict rare classes.
    batch_weight = row_count - 1 if heads[0].normalize == "batch" else row_count / _MIN_BATCH_SIZE
    return moving + ops.clip(batch_weight, 0, 1) * (current - moving)
