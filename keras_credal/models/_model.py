"""The base class of all credal models: adaptation, calibration and inference."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self, cast

import keras
import numpy as np
from keras import ops, tree
from numpy.typing import ArrayLike

from keras_credal._backend import (
    ExportTarget,
    Tensor,
    Tree,
    _distribute,
    _workarounds,
    is_concrete,
)
from keras_credal._calibration._options import validate_options
from keras_credal._data._batches import (
    is_stream,
    make_array_dataset,
    peek_inputs,
    standardize_stream,
    take_rows,
)
from keras_credal._data._groups import IdArgument, extract_ids
from keras_credal._data._inputs import (
    convert_string_arrays,
    standardize_call_inputs,
    standardize_inputs,
)
from keras_credal._data._names import attach_class_names
from keras_credal._inference import _predict
from keras_credal._inference._explain import OODExplainer, OODExplanation
from keras_credal._inference._feature_extractor import (
    BackboneOutputs,
)
from keras_credal._tasks import CredalOutputs
from keras_credal._tasks._parameters import Flags
from keras_credal._training import _callbacks
from keras_credal._training._calibration_run import run_calibration
from keras_credal._training._callbacks import Callbacks
from keras_credal._training._sampling import sample_data
from keras_credal.models._trainable_model import TrainableModel


class CredalModel(TrainableModel):
    """The base class of every credal model: a Functional `keras.Model` with its own loss.

    Use it in `isinstance` checks and annotations. To change the loss, subclass `CreNet` or
    `CredalEnsemble`, and override `compute_loss`.

    Attributes:
        num_classes: The number of classes.
        class_names: The name of each class, in the order of the outputs, or `None`.
        multi_label: Whether an example can have any number of the classes.
        columns: For each input that was fitted on a data frame, its column names.
        calibration: The `Calibration` of the current weights, or `None`.
    """

    # Adaptation and calibration

    def adapt(
        self,
        x: Tree,
        y: ArrayLike | None = None,
        *,
        extend: bool = False,
        verbose: int | str = "auto",
    ) -> Self:
        """Fits the OOD detector and the heads' correction on `x`, in one inference pass.

        `fit` ends with this. Call it after changing the weights in any other way. It clears the
        calibration. Trainable weights are unchanged.

        Args:
            x: Inputs like those of training, or a finite dataset of batches.
            y: Their labels. Without them, the midpoints are not refitted.
            extend: Whether inputs that were familiar stay so. By default, only those like `x` are.
            verbose: 0 hides the progress bar.

        Returns:
            The model.
        """
        extractor = self._feature_extractor
        extractor.random_layers.validate_deterministic()
        x, y = self._task.label_schema.match_data(x, y, len(extractor.label_shape), record=True)
        first_inputs, x = peek_inputs(x)
        sample = sample_data(
            x, y, extractor.specs, self._prediction_layer, len(extractor.label_shape)
        )
        _workarounds.update_normalization_constants(self)
        self._adaptation.adapt(
            *sample, 1 if verbose == "auto" else int(verbose), extend, is_stream(x)
        )
        extractor.schema.record_columns(first_inputs)
        return self

    def calibrate(
        self,
        x: Tree,
        y: ArrayLike | None = None,
        *,
        groups: IdArgument = None,
        strata: IdArgument = None,
        coverage: float | None = None,
        per_class: bool | None = None,
        false_alarms: float = 0.05,
        max_error: float | None = None,
        confidence: float | None = None,
        costs: Tree = None,
        referral_cost: float | None = None,
        distribution_coverage: float | None = None,
        verbose: int | str = "auto",
    ) -> Self:
        """Sets the model's guarantees and decision rules in place, on held-out rows.

        With labels it replaces any earlier calibration, corrects the class priors, fits a
        temperature, and widens the bounds until they contain the observed accuracy. Training
        discards it. An error leaves the model unchanged. Rows of `fit` or `adapt` raise one.

        Args:
            x: Inputs, or a finite dataset of batches.
            y: Labels. Without them, only the OOD threshold changes, and only `false_alarms`,
                `groups` and `strata` may be passed.
            groups: One id for each example, or the name of a column or dictionary key. Examples
                with one id may be dependent, and the guarantees hold for a random row of a new
                group. By default each example, with all its steps or pixels, is a group.
            strata: Ids in the same forms, of subpopulations in each of which the guarantees hold.
            coverage: The minimum probability that a new row's true class is in its conformal set;
                0.9 by default. A row is ambiguous if that set has several classes, unless
                `max_error` or `referral_cost` sets the rule.
            per_class: Whether `coverage` and `false_alarms` hold for each true class, and
                `max_error` for each predicted class.
            false_alarms: The OOD test's false positive rate: the maximum probability that a new
                in-distribution row is `unfamiliar`. With 0, only non-finite rows are.
            max_error: The maximum error rate among rows that do not abstain.
            confidence: The minimum probability, over the calibration sample, that `max_error`
                holds; 0.95 by default.
            costs: `costs[true][predicted]` for up to 256 classes: lists in class order, or
                dictionaries or a frame by name. `prediction` then minimises the expected cost. With
                `multi_label=True`, pass `{"false_positive": a, "false_negative": b}`, each one
                number or one for each label.
            referral_cost: A row is ambiguous if the expected cost of its prediction exceeds this.
                Without `costs`, an error costs 1.
            distribution_coverage: The minimum probability that a new row's whole label
                distribution lies within `lower` and `upper`. Requires soft labels, such as vote
                shares. The temperature and the widening are then fitted to those distributions.
            verbose: 0 hides the progress bar.

        Returns:
            The model.
        """
        options = validate_options(
            self.class_names or range(self.num_classes),
            false_alarms,
            self.multi_label,
            coverage=coverage,
            per_class=per_class,
            max_error=max_error,
            confidence=confidence,
            costs=costs,
            referral_cost=referral_cost,
            distribution_coverage=distribution_coverage,
        )
        self._feature_extractor.random_layers.validate_deterministic()
        self._adaptation.check_not_stale(is_calibrating=True)
        data, group_ids, stratum_ids = extract_ids(x, self._feature_extractor.specs, groups, strata)
        label_rank = len(self._feature_extractor.label_shape)
        x, y = self._task.label_schema.match_data(data, y, label_rank, source=x)
        options = options._replace(groups=group_ids, strata=stratum_ids)
        layer = self._prediction_layer
        parts = layer, self._function_cache, self._adaptation
        layer.calibration.set_parameters(run_calibration(*parts, (x, y), options, bool(verbose)))
        layer.checksum.update_checksum()
        return self

    # Inference

    def __call__(self, inputs: Tree, *args: object, **kwargs: object) -> CredalOutputs:
        inputs = standardize_call_inputs(inputs, self._feature_extractor.specs)
        return super().__call__(inputs, *args, **kwargs)

    def call(self, inputs: Tree, training: bool | None = None, mask: Tree = None) -> CredalOutputs:
        if training is None:  # Augmentation layers would default to True.
            return self(inputs, training=False, mask=mask)
        if training or not is_concrete(tree.flatten(inputs)[0]):
            return super().call(inputs, training=training, mask=mask)
        self._adaptation.check_not_stale()
        features, _ = self._feature_extractor(inputs, mask=mask)
        return self._predict_outputs(features, self._prediction_layer.read_flags())

    def _predict_outputs(self, inputs: BackboneOutputs, flags: Flags) -> CredalOutputs:
        """Runs the prediction layer as one graph, since its many small ops are slow eagerly."""
        specs = tree.map_structure(
            lambda x: keras.KerasTensor(x.shape), self._feature_extractor.outputs
        )
        function = partial(self._prediction_layer.predict_outputs, flags=flags)
        return self._function_cache.get_function(("outputs", flags), function, specs)(inputs)

    def predict(
        self,
        x: Tree,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        steps: int | None = None,
        callbacks: Callbacks = None,
        *,
        outputs: Sequence[str] | None = None,
    ) -> CredalOutputs:
        """Returns the outputs as NumPy arrays. Small examples run in batches of up to 256.

        With a class for each step or pixel, batches of arrays are split further to bound memory.
        The other arguments are Keras's.

        Args:
            outputs: The keys to return; all by default. What they do not require, such as the
                entropies, is not computed, unless Keras's own loop runs: on JAX, with `steps`,
                `callbacks` or a distribution strategy, or for inputs of varying shape.
        """
        keys = _predict.select_output_keys(self, outputs)
        if batch_size is not None and batch_size < 0:
            raise ValueError(f"`batch_size` must be positive. Received: {batch_size}.")
        if callbacks:
            self._function_cache.clear_if_outdated()
            callbacks = _callbacks.with_adaptation_hooks(callbacks, self._adaptation, True)
        else:
            self._adaptation.check_not_stale()
        extractor = self._feature_extractor
        size = extractor.label_shape[0] or batch_size or 32
        if not is_stream(x):
            x = standardize_inputs(x, extractor.specs)
            size = size if steps else _predict.choose_batch_size(extractor, x, batch_size)
        if steps or callbacks or _predict.needs_keras_loop(self, x):
            x = (
                standardize_stream(x, extractor.specs)
                if is_stream(x)
                else make_array_dataset((x,), size, False)
            )
            with self._use_steps_per_execution(1):
                results = self._restore_dtypes(super().predict(x, None, verbose, steps, callbacks))
        else:
            verbosity = 1 if verbose == "auto" else int(verbose)
            predict_batch = self._make_batch_predictor(keys)
            results = _predict.run_predict_loop(
                self, predict_batch, x, extractor.specs, size, verbosity
            )
        results = {key: values for key, values in results.items() if key in keys}
        return cast(CredalOutputs, attach_class_names(results, self.class_names))

    def explain_ood(self, x: Tree) -> OODExplanation:
        """Returns the signals and the input columns that raise each example's `ood_score`.

        The network runs once more for each column of a table, so pass only the rows in question.

        Args:
            x: Inputs, or a finite dataset of batches.
        """
        self._adaptation.check_not_stale()
        return OODExplainer(self._prediction_layer, self._function_cache).explain_rows(x)

    def predict_on_batch(self, x: Tree) -> CredalOutputs:
        self._adaptation.check_not_stale()
        x = take_rows(standardize_inputs(x, self._feature_extractor.specs), slice(None))
        return cast(CredalOutputs, self._make_batch_predictor(list(self.output))(x))

    def _make_batch_predictor(self, keys: Sequence[str]) -> Callable[[Tree], dict[str, np.ndarray]]:
        if not _predict.uses_cached_graph(self):
            predict_on_batch = super().predict_on_batch
            return lambda x: self._restore_dtypes(predict_on_batch(convert_string_arrays(x)))
        flags = self._prediction_layer.read_flags()

        def select_outputs(inputs: BackboneOutputs, mask: Tensor) -> dict[str, Tensor]:
            outputs = self._prediction_layer.predict_outputs(inputs, flags=flags)
            return {key: outputs[key] for key in keys}  # TensorFlow prunes the other ops.

        return partial(self._function_cache.run_batch, (frozenset(keys), flags), select_outputs)

    def predict_step(self, *args: Tree) -> Tree:
        outputs = super().predict_step(*args)
        if _distribute.is_multi_worker(self):  # Workers cannot exchange booleans.
            return {key: ops.cast(x, "float32") for key, x in outputs.items()}
        return outputs

    def _restore_dtypes(self, outputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        if not _distribute.is_multi_worker(self):
            return outputs
        return {key: x.astype(self.output[key].dtype, copy=False) for key, x in outputs.items()}

    def export(self, *args: Any, **kwargs: Any) -> None:
        self._feature_extractor.random_layers.validate_deterministic()
        self._adaptation.check_not_stale()
        inputs = list(self._feature_extractor.outputs)
        outputs = self._prediction_layer(inputs, target=ExportTarget.SERVER)
        model = keras.Model(self.input, outputs, name=self.name)
        model(self.input)  # Keras exports to ONNX only a model that has been called.
        return model.export(*args, **kwargs)
