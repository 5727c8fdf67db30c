"""Operations that `keras.ops` lacks, on TensorFlow and JAX: tracing, control flow and replicas."""

import contextlib
import enum
import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

type Tensor = Any
"""A backend tensor, or anything that converts to one."""

type Tree = Any
"""A nested structure of tensors, arrays or their specifications, as in `keras.tree`."""

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"

if ON_TENSORFLOW:
    import tensorflow as tf
elif keras.backend.backend() == "jax":
    import jax
else:
    raise ImportError(
        "keras_credal requires the TensorFlow or JAX backend. Received: "
        f"{keras.backend.backend()!r}. Set KERAS_BACKEND=tensorflow or KERAS_BACKEND=jax."
    )


class ExportTarget(enum.Enum):
    """The runtime that a graph is built for."""

    NONE = enum.auto()
    """Keras itself, where weights and calibration parameters are variables."""
    SERVER = enum.auto()
    """An export for large batches. Everything that depends only on the weights is constant."""
    EDGE = enum.auto()
    """An export for phones and microcontrollers: float16-safe, with no loop or sort."""


def is_concrete(x: Tensor) -> bool:
    """Whether `x` has values, as opposed to being symbolic or traced."""
    if isinstance(x, keras.KerasTensor):
        return False
    return tf.executing_eagerly() if ON_TENSORFLOW else not isinstance(x, jax.core.Tracer)


def to_numpy(x: Tensor) -> np.ndarray:
    return np.asarray(x.numpy() if hasattr(x, "numpy") else x)


def read_variable(variable: keras.Variable) -> np.ndarray:
    """Returns the current value, even while a TensorFlow graph is being traced."""
    with tf.init_scope() if ON_TENSORFLOW else contextlib.nullcontext():
        return to_numpy(variable)


def compile_with_xla(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compiles a pure function with one result, once for each input shape."""
    if not ON_TENSORFLOW:
        return jax.jit(function)

    # Each shape has its own `tf.function`, which avoids the warning about retracing.
    @functools.cache
    def trace_for_specs(*specs: tf.TensorSpec) -> Callable[..., Tensor]:
        traced = tf.function(lambda *x: function(*x), jit_compile=True, autograph=False)
        return traced.get_concrete_function(*specs)

    def run_compiled(*tensors: Tensor) -> Tensor:
        return trace_for_specs(*(tf.TensorSpec(x.shape, x.dtype) for x in tensors))(*tensors)

    # A tape cannot differentiate a loop inside XLA, so the gradient is computed without XLA.
    @tf.custom_gradient
    def run_with_gradient(*tensors: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        def compute_gradient(upstream: Tensor) -> Tensor:
            with tf.GradientTape() as tape:
                tape.watch(tensors)
                result = function(*tensors)
            return tape.gradient(result, tensors, upstream)

        return run_compiled(*map(tf.stop_gradient, tensors)), compute_gradient

    def call_function(*values: Tensor) -> Tensor:
        runner = run_with_gradient if any(map(tf.is_tensor, values)) else run_compiled
        return runner(*map(tf.convert_to_tensor, values))

    return call_function


def trace_graph(function: Callable[[Tree], Tree], specs: Tree) -> tf.types.experimental.Callable:
    """Traces `function` for inputs like the symbolic `specs`. The result takes them flattened."""

    def call_flat(*flat: Tensor) -> Tree:
        return function(keras.tree.pack_sequence_as(specs, flat))

    signature = [tf.TensorSpec(x.shape, x.dtype) for x in keras.tree.flatten(specs)]
    return tf.function(call_flat, autograph=False).get_concrete_function(*signature)


def trace_function(function: Callable[[Tree], Tree], specs: Tree) -> Callable[[Tree], Tree]:
    """Returns `function` as one TensorFlow graph for inputs like the symbolic `specs`.

    It stays eager on JAX, where compilation takes longer than it saves, and for inputs of variable
    shape, which would require a graph each.
    """
    flat_specs = keras.tree.flatten(specs)
    if not ON_TENSORFLOW or any(None in x.shape[1:] for x in flat_specs):
        return function
    graph = trace_graph(function, specs)

    def run_graph(inputs: Tree) -> Tree:
        pairs = zip(keras.tree.flatten(inputs), flat_specs, strict=True)
        return graph(*(keras.ops.convert_to_tensor(x, spec.dtype) for x, spec in pairs))

    return run_graph


def disable_autograph[Function](function: Function) -> Function:
    """Disables AutoGraph for `function` and its callees, which shortens tracing."""
    return tf.autograph.experimental.do_not_convert(function) if ON_TENSORFLOW else function


def list_graph_nodes(graph: tf.compat.v1.GraphDef) -> list[tf.compat.v1.NodeDef]:
    """Returns the nodes of `graph` and of the functions that it calls."""
    return [*graph.node, *(node for x in graph.library.function for node in x.node_def)]


def compute_argmax(x: Tensor) -> Tensor:
    """`argmax` over the last axis, as int32. `keras.ops.argmax` does not convert to TFLite.

    Ties resolve to the first index, except on a mobile GPU.
    """
    if not ON_TENSORFLOW:
        return jax.numpy.argmax(x, -1).astype("int32")
    # LiteRT's GPU kernels pad the last axis, and would include the padding in the reduction.
    indices = tf.argmax(tf.reshape(x, (-1, x.shape[-1], 1)), 1, "int32")
    return tf.reshape(indices, (-1,) if len(x.shape) == 2 else tf.shape(x)[:-1])


def gather_columns(x: Tensor, columns: Tensor) -> Tensor:
    """Gathers along the last axis in one op, where `take_along_axis` emits dozens.

    `columns` has the leading axes of `x`, followed by any others.
    """
    if ON_TENSORFLOW:
        return tf.gather(x, columns, axis=len(x.shape) - 1, batch_dims=len(x.shape) - 1)
    flat = columns.reshape(*x.shape[:-1], math.prod(columns.shape[x.ndim - 1 :]))
    return jax.numpy.take_along_axis(x, flat, -1, mode="clip").reshape(columns.shape)


def run_while_loop(
    condition: Callable[..., Tensor], body: Callable[..., Tree], state: Tree, max_iterations: int
) -> tuple[Tensor, ...]:
    """A bounded `while_loop` that, unlike Keras's, is differentiable on JAX."""
    if ON_TENSORFLOW:
        return tuple(tf.while_loop(condition, body, state, maximum_iterations=max_iterations))

    def run_iteration(_: int, values: Tree) -> Tree:
        return jax.lax.cond(condition(*values), body, lambda *x: x, *values)

    return jax.lax.fori_loop(0, max_iterations, run_iteration, state)


def assert_in_graph(condition: Tensor, message: str, value: Tensor) -> Tensor:
    """Returns `value` if `condition` holds. Otherwise raises, or returns NaN under XLA and JAX."""
    if ON_TENSORFLOW:
        tf.debugging.Assert(condition, [message])
    return keras.ops.where(condition, value, np.nan)


def read_scalar(variable: keras.Variable, target: ExportTarget) -> Tensor:
    """Returns a tensor, or for an export a float, so that a condition on it adds no ops."""
    if target is ExportTarget.NONE:
        return keras.ops.convert_to_tensor(variable)
    return float(read_variable(variable))
