"""The one cache of a model's traced functions."""

import contextlib
import operator
from collections.abc import Callable, Hashable, Iterator

import keras
import numpy as np
from keras import tree

from keras_credal._backend import Tensor, Tree, to_numpy, trace_function
from keras_credal._backend._workarounds import list_traced_constants
from keras_credal._data._batches import count_rows, take_rows
from keras_credal._data._inputs import convert_string_arrays
from keras_credal._inference._feature_extractor import (
    BackboneOutputs,
    FeatureExtractor,
    PrecomputedInputs,
)


class InferenceFunctionCache:
    """Traces each function once, until the variables or constants that it captured are replaced."""

    def __init__(self, model: keras.Model, feature_extractor: FeatureExtractor) -> None:
        self._model = model
        self.feature_extractor = feature_extractor
        self._functions: dict[Hashable, Tree] = {}
        self._captured = self._list_captured()

    def _list_captured(self) -> list[object]:
        layers = self.feature_extractor.model
        return [*layers.weights, *list_traced_constants(layers)]

    def clear_if_outdated(self) -> None:
        """Must be called before the cached functions, or those of Keras, are used."""
        captured = self._list_captured()
        is_same_size = len(captured) == len(self._captured)
        if is_same_size and all(map(operator.is_, captured, self._captured, strict=True)):
            return
        self._captured = captured
        self.retrace_functions()

    def retrace_functions(self) -> None:
        """Drops the cached functions, and those of Keras."""
        self.clear_functions()
        for name in ("train", "test", "predict"):
            if getattr(self._model, f"{name}_function", None) is not None:
                getattr(self._model, f"make_{name}_function")(force=True)

    def clear_functions(self) -> None:
        self._functions.clear()

    def get_function(
        self, key: Hashable, function: Callable[[Tree], Tree], specs: Tree
    ) -> Callable[[Tree], Tree]:
        """Returns the cached graph for `key`, traced for inputs like the symbolic `specs`."""
        if self._model.run_eagerly:
            return function
        if key not in self._functions:
            self._functions[key] = trace_function(function, specs)
        return self._functions[key]

    def run_batch(
        self, key: Hashable, function: Callable[[BackboneOutputs, Tensor], Tree], x: Tree
    ) -> Tree:
        """Runs the feature extractor on a batch of arrays, and `function` on its outputs and mask.

        Returns the results as NumPy arrays. Each must have the examples or rows on axis 0, since a
        batch below the model's fixed batch size is padded, and the results are truncated.
        """
        extractor = self.feature_extractor
        specs = extractor.inputs
        if is_precomputed := isinstance(x, PrecomputedInputs):
            specs = PrecomputedInputs(specs, extractor.shared_outputs)
        example_count = count_rows(x)
        batch_size = max(extractor.label_shape[0] or 0, example_count)
        if batch_size > example_count:
            x = take_rows(x, np.arange(batch_size) % example_count)
        graph = self.get_function((key, is_precomputed), lambda x: function(*extractor(x)), specs)

        def truncate_result(result: Tensor) -> np.ndarray:
            array = to_numpy(result)
            return array[: len(array) * example_count // batch_size]

        return tree.map_structure(
            truncate_result, graph(convert_string_arrays(x)), none_is_leaf=False
        )

    @contextlib.contextmanager
    def use_steps_per_execution(self, step_count: int) -> Iterator[None]:
        """Swaps in the Keras train and test functions that were traced for `step_count`."""
        previous = self._swap_step_functions(step_count)
        try:
            yield
        finally:
            self._swap_step_functions(previous)

    def _swap_step_functions(self, step_count: int) -> int:
        model = self._model
        previous = model.steps_per_execution
        if step_count != previous:
            self._functions[previous] = model.train_function, model.test_function
            model.train_function, model.test_function = self._functions.pop(
                step_count, (None, None)
            )
            model.steps_per_execution = step_count
        return previous
