"""Fits the calibration parameters: some on tuning groups, and the guarantees' on all others."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import ArrayLike

from keras_credal._backend import Tree, to_numpy
from keras_credal._calibration._cells import Cell, RowLayout
from keras_credal._calibration._conformal import compute_conformal_thresholds, compute_p_value_table
from keras_credal._calibration._distribution import (
    fit_distribution_scale,
    fit_distribution_shape,
    validate_soft_labels,
)
from keras_credal._calibration._options import CalibrationOptions, Classes
from keras_credal._calibration._record import get_ood_threshold
from keras_credal._calibration._risk_control import (
    select_class_thresholds,
    select_confidence_threshold,
)
from keras_credal._calibration._rows import (
    RowReader,
    Rows,
    RowSource,
    concatenate_rows,
    map_arrays,
)
from keras_credal._calibration._scoring import FeatureFunction, RowScorer, RowScores
from keras_credal._calibration._tuning import TuningSizes, count_tuning_groups, rank_groups
from keras_credal._calibration._widening import fit_widening
from keras_credal._data._batches import is_stream, peek_batch
from keras_credal._data._overlap import validate_held_out
from keras_credal._inference._function_cache import InferenceFunctionCache
from keras_credal._inference._prediction_layer import PredictionLayer
from keras_credal._tasks._parameters import P_VALUE_TABLE_SIZE, CalibrationParameters

_NO_ROWS_MESSAGE = (
    "The data has no rows to calibrate on: all are non-finite, masked or have zero weight."
)


class Calibrator:
    """Computes parameters for a prediction layer, without modifying it.

    Attributes:
        is_outlier: The detector's own flag for each held-out row of the last `fit_parameters`.
        has_labels: Whether those rows had labels.
    """

    def __init__(self, layer: PredictionLayer, cache: InferenceFunctionCache) -> None:
        self._layer = layer
        self._task = layer.task
        self._classes: Classes = layer.task.class_names or range(layer.task.num_classes)
        self._scorer = RowScorer(layer, cache)
        self.has_labels = False
        self.is_outlier = np.zeros(0, bool)

    def fit_parameters(
        self,
        x: Tree,
        y: ArrayLike | None,
        options: CalibrationOptions,
        verbose: int = 0,
        extract_features: FeatureFunction | None = None,
    ) -> CalibrationParameters:
        """Without labels, returns the current parameters with a new OOD threshold.

        `extract_features` replaces the feature extractor, as a quantised one does in an export.
        """
        if options.distribution_coverage and not self._task.supports_distributions:
            raise ValueError(
                "`distribution_coverage` requires a model with one class for each row. Received: "
                f"a model with a {type(self._task).__name__}. Omit `distribution_coverage`."
            )
        self.has_labels, x = peek_has_labels(x, y)
        if not self.has_labels:
            options.validate_without_labels()
        scorer = self._scorer._replace(extract_features=extract_features)
        specs = scorer.cache.feature_extractor.specs
        reader = RowReader(scorer.run_network, specs, self._task, verbose)
        previous = self._layer.calibration.get_parameters()
        source = reader.make_source(x, y, options, bool(previous.has_detector_rows))
        validate_held_out(source.hashes[source.is_used], self._layer.get_training_data())
        fit = self._fit_labelled if self.has_labels else self._fit_unlabelled
        return fit(source, options)._replace(
            has_detector_rows=previous.has_detector_rows,
            has_detector_groups=previous.has_detector_groups,
        )

    def _fit_unlabelled(
        self, source: RowSource, options: CalibrationOptions
    ) -> CalibrationParameters:
        previous = self._layer.calibration.get_parameters()
        is_current = self._layer.checksum.is_current()
        parameters = (previous if is_current else CalibrationParameters())._replace(
            ranks_by_entropy=not self._layer.has_fitted_detector, max_error=0.0, confidence=0.0
        )
        if not parameters.has_sets:
            parameters = _with_id_counts(parameters, options)
        scores = self._score_blocks(source.read_blocks(source.is_used), parameters)
        self.is_outlier = scores.is_outlier
        layout = source.make_layout(scores.example_indices, source.is_used)
        parameters = self._with_p_values(parameters, scores, layout, options)
        if previous.has_sets and not is_current:
            message = "The weights have changed, so the labelled calibration is discarded."
            warnings.warn(f"{message} Call `calibrate` with labels.", stacklevel=5)
        elif previous.has_sets:
            _warn_of_lapsed_guarantees(previous, options)
        return parameters

    def _fit_labelled(
        self, source: RowSource, options: CalibrationOptions
    ) -> CalibrationParameters:
        # Whether the OOD scores, or the rows that `max_error` tests, depend on the widening.
        has_both_rules = options.referral_cost is not None and options.max_error is not None
        uses_upper_cost = has_both_rules and not self._layer.heads.has_point_estimate
        scores_use_widening = uses_upper_cost or not self._layer.has_fitted_detector
        groups = source.groups[source.is_used]
        group_count = len(np.unique(groups))

        def count_tuning(count: int) -> TuningSizes:
            return count_tuning_groups(count, options, scores_use_widening)

        def count_scale_groups(count: int) -> int:
            sizes = count_tuning(count)
            return (
                sizes.total_count - sizes.fit_count
                if scores_use_widening
                else count - sizes.total_count
            )

        ranks = np.full(len(source.groups), np.inf)
        strata = None if source.strata is None else source.strata.codes[source.is_used]
        ranks[source.is_used] = rank_groups(groups, strata)
        is_fitted, is_tuning = (ranks <= count for count in count_tuning(group_count))

        parameters = self._make_initial_parameters(options)
        sample, is_complete = source.read_sample(is_fitted)
        if sample is not None:
            parameters = self._fit_sample(sample, source, parameters, scores_use_widening)
        # The scale is a quantile over groups that fit nothing else. Those are the held-out ones,
        # unless their other scores depend on it.
        scale_arguments = source, group_count, count_scale_groups
        if options.distribution_coverage and scores_use_widening:
            is_scale = is_tuning & ~is_fitted
            parts = [self._scorer.score_rows(x, parameters) for x in source.read_blocks(is_scale)]
            parameters = _with_scale(parameters, parts, is_scale, *scale_arguments)
        blocks = source.read_blocks(source.is_used)
        if sample is not None and is_complete:
            blocks = itertools.chain([sample], source.read_blocks(~is_fitted))
        scores = self._score_blocks(blocks, parameters)
        layout = source.make_layout(scores.example_indices, ~is_tuning)
        self.is_outlier = scores.is_outlier[layout.is_held_out]
        if scores.is_distribution is not None:
            validate_soft_labels(scores.is_distribution)
        if not scores_use_widening and options.distribution_coverage:
            parameters = _with_scale(parameters, [scores], ~is_tuning, *scale_arguments)
        elif not scores_use_widening:
            parameters = _with_widening(parameters, scores)
        parameters = self._with_sets(parameters, scores, layout, options)
        # Unlike the entropy, the detector's score does not depend on the tuning rows.
        reference = layout._replace(
            is_held_out=layout.is_held_out | self._layer.has_fitted_detector
        )
        parameters = self._with_p_values(parameters, scores, reference, options)
        return self._with_error_limit(parameters, scores, layout, options)

    def _make_initial_parameters(self, options: CalibrationOptions) -> CalibrationParameters:
        parameters = CalibrationParameters(
            ranks_by_entropy=not self._layer.has_fitted_detector,
            has_sets=True,
            has_point_estimate=self._layer.heads.has_point_estimate,
            coverage=options.coverage,
            per_class=options.per_class,
            max_error=options.max_error or 0.0,
            confidence=options.confidence if options.max_error else 0.0,
            has_costs=options.costs is not None,
            costs=0.0 if options.costs is None else options.costs.astype("float32"),
            has_referral=options.referral_cost is not None,
            referral_cost=options.referral_cost or 0.0,
            distribution_coverage=options.distribution_coverage or 0.0,
        )
        return _with_id_counts(parameters, options)

    def _fit_sample(
        self, rows: Rows, source: RowSource, parameters: CalibrationParameters, fits_widening: bool
    ) -> CalibrationParameters:
        groups = source.groups[rows.example_indices]
        parameters = self._scorer.fit_probabilities(rows, groups, parameters)
        if parameters.distribution_coverage:
            bounds = map_arrays(to_numpy, self._scorer.compute_bounds(rows, parameters))
            return fit_distribution_shape(self._task, rows.targets, bounds, parameters)
        if fits_widening:
            return _with_widening(parameters, self._scorer.score_rows(rows, parameters))
        return parameters

    def _score_blocks(self, blocks: Iterable[Rows], parameters: CalibrationParameters) -> RowScores:
        if not (parts := [self._scorer.score_rows(rows, parameters) for rows in blocks]):
            raise ValueError(_NO_ROWS_MESSAGE)
        return concatenate_rows(parts)

    def _with_sets(
        self,
        parameters: CalibrationParameters,
        scores: RowScores,
        layout: RowLayout,
        options: CalibrationOptions,
    ) -> CalibrationParameters:
        assert scores.label_scores is not None
        labels, conformity = scores.label_scores.strata, scores.label_scores.conformity
        row_count = len(layout.groups)
        if scores.label_scores.target_counts is not None:
            layout = layout.repeat_rows(scores.label_scores.target_counts)
        cells: Iterable[list[Cell]] = [layout.list_cells()]
        if options.per_class:
            cells = layout.iterate_class_cells(labels, self._classes)
        thresholds = compute_conformal_thresholds(conformity, cells, options.coverage)
        thresholds = np.broadcast_to(thresholds, len(self._classes))
        return parameters._replace(thresholds=thresholds, labelled_rows=row_count)

    def _with_p_values(
        self,
        parameters: CalibrationParameters,
        scores: RowScores,
        layout: RowLayout,
        options: CalibrationOptions,
    ) -> CalibrationParameters:
        cells = layout.list_cells()
        if options.per_class and scores.label_scores is not None and not self._task.is_multi_label:
            class_cells = layout.iterate_class_cells(scores.label_scores.strata, self._classes)
            cells = [*itertools.chain.from_iterable(class_cells), *cells]
        # The detector's score has the rounding error of a number near 1. Entropies have far less.
        scale = 0.01 if parameters.ranks_by_entropy else 1.0
        table = compute_p_value_table(
            scores.ood_scores, cells, options.false_alarms, P_VALUE_TABLE_SIZE, scale
        )
        return parameters._replace(
            is_calibrated=True,
            false_alarms=options.false_alarms,
            levels=table.levels,
            p_values=table.p_values,
            least_p_value=table.min_p_value,
            familiarity_rows=layout.is_held_out.sum(),
        )

    def _with_error_limit(
        self,
        parameters: CalibrationParameters,
        scores: RowScores,
        layout: RowLayout,
        options: CalibrationOptions,
    ) -> CalibrationParameters:
        if options.max_error is None or (labelled := scores.label_scores) is None:
            return parameters
        threshold = get_ood_threshold(parameters)
        is_in_distribution = scores.ood_scores <= (math.inf if threshold is None else threshold)
        is_candidate = is_in_distribution & ~labelled.is_referred
        rows = labelled.confidence, labelled.is_error, is_candidate, layout.list_cells()
        limit = options.max_error, options.confidence
        if not options.per_class or labelled.prediction is None:
            return parameters._replace(min_probability=select_confidence_threshold(*rows, *limit))
        thresholds = select_class_thresholds(*rows, *limit, labelled.prediction, self._classes)
        return parameters._replace(
            min_probability=thresholds.min(),
            has_class_min_probabilities=True,
            class_min_probabilities=thresholds,
        )


def peek_has_labels(x: Tree, y: ArrayLike | None) -> tuple[bool, Tree]:
    """Returns whether the data has labels, and the unconsumed `x`."""
    if y is None and is_stream(x):
        (_, y, _), x = peek_batch(x)
    return y is not None, x


def _with_id_counts(
    parameters: CalibrationParameters, options: CalibrationOptions
) -> CalibrationParameters:
    return parameters._replace(
        group_count=len(options.groups.names) if options.groups else 0,
        stratum_count=len(options.strata.names) if options.strata else 0,
    )


def _with_widening(parameters: CalibrationParameters, scores: RowScores) -> CalibrationParameters:
    assert scores.label_scores is not None
    lower, upper, confidence, _ = scores.label_scores.top_class
    is_correct = scores.label_scores.is_top_class_correct
    odds, contamination = fit_widening(confidence, lower, upper, is_correct)
    return parameters._replace(widening_odds=odds, widening_share=contamination)


def _with_scale(
    parameters: CalibrationParameters,
    parts: list[RowScores],
    is_scale: np.ndarray,
    source: RowSource,
    group_count: int,
    count_scale_groups: Callable[[int], int],
) -> CalibrationParameters:
    """Sets `distribution_scale` from the rows of the examples in the mask `is_scale`."""
    indices = np.concatenate([np.zeros(0, int), *(part.example_indices for part in parts)])
    scores = np.concatenate([np.zeros(0), *(np.asarray(x.distribution_scores) for x in parts)])
    cells = source.make_layout(indices, is_scale).list_cells()
    coverage = parameters.distribution_coverage
    scale = fit_distribution_scale(scores, cells, coverage, group_count, count_scale_groups)
    return parameters._replace(distribution_scale=scale)


def _warn_of_lapsed_guarantees(
    previous: CalibrationParameters, options: CalibrationOptions
) -> None:
    """Names what a new OOD threshold, fitted without labels, no longer guarantees."""
    lapsed = {
        f"max_error={previous.max_error:.6g} lapses (its threshold stays)": previous.max_error,
        "`false_alarms` lapses for each class": previous.per_class,
        "`false_alarms` lapses for a new group": previous.group_count and not options.groups,
        "`false_alarms` lapses in each stratum": previous.stratum_count and not options.strata,
    }
    if any(lapsed.values()):
        warnings.warn(
            "A new OOD threshold changes which rows abstain, so the guarantee "
            f"{'; '.join(itertools.compress(lapsed, lapsed.values()))}. To renew it, call "
            "`calibrate` with labels, the earlier options and `false_alarms` together.",
            stacklevel=6,
        )
