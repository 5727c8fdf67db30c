"""Fits, extends or relaxes the OOD detectors of a model and its members, for one training run."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import keras
import numpy as np

from keras_credal._backend import to_numpy
from keras_credal._backend._workarounds import list_sublayers
from keras_credal._calibration._detector_split import DetectorReservoir
from keras_credal._data._sample import StratifiedReservoir
from keras_credal._inference._function_cache import InferenceFunctionCache
from keras_credal._inference._prediction_layer import PredictionLayer
from keras_credal._ood import (
    DetectorRows,
    DetectorSample,
    OODDetector,
    compute_outlier_rate,
    extend_detector,
    fit_detectors,
    read_rows,
    relax_detector,
    update_detectors,
)
from keras_credal._ood._weighting import extend_weights, fit_weights, select_weighting_rows
from keras_credal._training._clean_inputs import make_deblurred_sample
from keras_credal._training._sampling import SampledFeatures, extract_features

_MIN_CLEAN_EXAMPLES = 20
"""Fewer validation examples do not show whether the detector accepts clean inputs."""

_MAX_CLEAN_OUTLIER_RATE = 0.02

type _Detectors = dict[OODDetector, tuple[int, ...]]
"""Each detector, and the indices of the features that it scores."""


@dataclass
class TrainingRun:
    """One `fit`, or consecutive calls to `train_on_batch`."""

    reservoir: StratifiedReservoir | None
    allow_extend: bool = False
    """Whether the detector was fitted at the start, so that its rows must stay familiar."""
    may_be_augmented: bool = False
    initial_weights: list[tuple[keras.Variable, np.ndarray]] | None = None
    """The feature extractor's weights at the start, if the detector was fitted for them."""
    initial_state: list[list[np.ndarray]] | None = None
    """The detectors' weights before the run's first `adapt`."""
    validation_reservoir: DetectorReservoir | None = None
    validation_size: int = 0
    """The number of examples that it had received at the last `adapt`."""


class DetectorUpdater:
    """Runs the samples of a training run through the network, and updates the detectors on them."""

    def __init__(
        self,
        layer: PredictionLayer,
        member_layers: Sequence[PredictionLayer],
        cache: InferenceFunctionCache,
    ) -> None:
        self._layer = layer
        self._member_layers = list(member_layers)
        self._cache = cache

    @contextlib.contextmanager
    def extend_to_held_out(self, reservoir: DetectorReservoir) -> Iterator[bool]:
        """Extends the detector if it flags the rows, and yields whether. An error reverts that."""
        layer = self._layer
        assert layer.detector is not None
        detectors = {layer.detector: layer.detector_indices}
        rows = self._read_rows(detectors, reservoir).get(layer.detector)
        if rows is None or compute_outlier_rate(layer.detector, rows) <= _MAX_CLEAN_OUTLIER_RATE:
            yield False
            return
        with modify_detector(layer, has_detector_rows=True):
            extend_detector(layer.detector, rows)
            yield True

    def fit_or_extend(
        self, run: TrainingRun, detectors: _Detectors, sample: SampledFeatures, has_labels: bool
    ) -> list[OODDetector]:
        """Returns the detectors that were extended, as opposed to refitted."""

        def select_features(
            sample: SampledFeatures,
        ) -> tuple[list[list[np.ndarray]], DetectorSample]:
            features = [[sample.features[i] for i in indices] for indices in detectors.values()]
            return features, sample.detector_sample

        if not detectors:
            return []
        if not run.allow_extend:
            fit_detectors(list(detectors), *select_features(sample))
            return []
        # A run adds its rows once, however often it adapts.
        every = [x.detector for x in (self._layer, *self._member_layers) if x.detector]
        run.initial_state = run.initial_state or [x.get_weights() for x in every]
        for detector, weights in zip(every, run.initial_state, strict=True):
            detector.set_weights(weights)
        previous = self._extract_initial_features(run, sample, has_labels)
        is_extended = update_detectors(
            list(detectors),
            select_features(sample),
            select_features(previous) if previous else None,
        )
        return list(itertools.compress(detectors, is_extended))

    def _extract_initial_features(
        self, run: TrainingRun, sample: SampledFeatures, has_labels: bool
    ) -> SampledFeatures | None:
        """Returns the rows of `sample` as the weights at the start of the run computed them."""
        if run.initial_weights is None or run.reservoir is None:
            return None
        with _use_weights(run.initial_weights) as has_changed:
            if not has_changed:
                return sample
            previous = self.run_sample(run.reservoir, has_labels)
        hashes = sample.detector_sample.input_hashes
        is_aligned = previous and np.array_equal(previous.detector_sample.input_hashes, hashes)
        return previous if is_aligned else None

    def accept_clean_inputs(
        self,
        run: TrainingRun,
        detectors: _Detectors,
        sample: SampledFeatures,
        extended: list[OODDetector],
    ) -> bool:
        """Relaxes detectors that may flag clean inputs. Returns whether validation rows did so."""
        assert run.reservoir is not None
        validation = {}
        if run.validation_reservoir is not None:
            run.validation_size = run.validation_reservoir.pass_size
            validation = self._read_rows(detectors, run.validation_reservoir)
        validation = {x: v for x, v in validation.items() if len(v.repeats) >= _MIN_CLEAN_EXAMPLES}
        deblurred = None if validation else make_deblurred_sample(run.reservoir)
        has_changed = False
        for detector, clean_rows in (validation or self._read_rows(detectors, deblurred)).items():
            if validation and compute_outlier_rate(detector, clean_rows) <= _MAX_CLEAN_OUTLIER_RATE:
                continue
            members = [sample.features[index] for index in detectors[detector]]
            rows = read_rows(detector, members, sample.detector_sample)
            relax_detector(detector, rows, clean_rows, detector in extended)
            if validation:
                extend_detector(detector, clean_rows)
                has_changed = True
        return has_changed

    def _read_rows(
        self, detectors: _Detectors, reservoir: StratifiedReservoir | None
    ) -> dict[OODDetector, DetectorRows]:
        """Runs unlabelled examples through the network. The result is empty if none is valid."""
        sample = self.run_sample(reservoir, True) if reservoir else None
        if sample is None:
            return {}
        return {
            detector: read_rows(
                detector, [sample.features[i] for i in members], sample.detector_sample
            )
            for detector, members in detectors.items()
        }

    def run_sample(
        self,
        reservoir: StratifiedReservoir,
        has_labels: bool,
        verbose: int = 0,
        fits_heads: bool = False,
    ) -> SampledFeatures | None:
        with _preserve_recurrent_states(self._cache.feature_extractor.model):
            return extract_features(
                self._layer, self._cache, reservoir, has_labels, verbose, fits_heads
            )


@contextlib.contextmanager
def modify_detector(layer: PredictionLayer, has_detector_rows: bool) -> Iterator[None]:
    """Records `has_detector_rows`. An error restores that and the detector's weights."""
    assert layer.detector is not None
    weights, parameters = layer.detector.get_weights(), layer.calibration.get_parameters()
    try:
        layer.calibration.set_parameters(parameters._replace(has_detector_rows=has_detector_rows))
        yield
    except BaseException:
        layer.detector.set_weights(weights)
        layer.calibration.set_parameters(parameters)
        raise


def fit_signal_weights(
    layers: dict[PredictionLayer, tuple[int, ...]],
    sample: SampledFeatures,
    extended: list[OODDetector],
) -> None:
    """The first layer is the model's own. The others are members', with one feature index each."""
    for position, (layer, indices) in enumerate(layers.items()):
        if layer.detector is None:
            continue
        rows, logit_count = select_weighting_rows(sample.detector_sample, layer.task.num_classes)
        features = [sample.features[i] for i in (indices if position else sorted(sample.features))]
        midpoints = layer.heads.compute_corrected_logits(
            [x[rows[:logit_count]] for x in features]
        ).midpoints
        members = [sample.features[i][rows] for i in indices]
        if layer.detector in extended:
            extend_weights(layer.detector, members, to_numpy(midpoints))
        else:
            arguments = sample.detector_sample, rows, layer.task.is_multi_label
            fit_weights(layer.detector, members, to_numpy(midpoints), *arguments)


@contextlib.contextmanager
def _use_weights(values: list[tuple[keras.Variable, np.ndarray]]) -> Iterator[bool]:
    """Assigns `values` temporarily. Yields whether any differs from the current one."""
    replaced = []
    try:
        for variable, value in values:
            if not np.array_equal(current := np.array(to_numpy(variable)), value):
                replaced.append((variable, current))
                variable.assign(value)
        yield bool(replaced)
    finally:
        for variable, current in replaced:
            variable.assign(current)


@contextlib.contextmanager
def _preserve_recurrent_states(model: keras.Model) -> Iterator[None]:
    """The sample is not a continuation of a stateful layer's sequences."""
    layers = [x for x in list_sublayers(model) if isinstance(x, keras.layers.RNN) and x.stateful]
    states = [(x, to_numpy(x)) for layer in layers for x in keras.tree.flatten(layer.states)]
    try:
        yield
    finally:
        for variable, value in states:
            variable.assign(value)
