"""Attributes each row's OOD score to the detector's signals, and to the input columns."""

from collections.abc import Iterator
from typing import TypedDict

import numpy as np
from keras import tree

from keras_credal._backend import Tensor, Tree
from keras_credal._data._batches import concatenate_batches, iterate_batches
from keras_credal._inference._feature_extractor import BackboneOutputs
from keras_credal._inference._function_cache import InferenceFunctionCache
from keras_credal._inference._prediction_layer import MAX_OOD_SCORE, PredictionLayer
from keras_credal._ood import _fusion


class OODExplanation(TypedDict):
    """The result of `explain_ood`. Each array has one value an example, in units of `ood_score`.

    Attributes:
        signals: For each signal, the amount by which it raises the score.
        columns: The same for each column of a table, or each channel of another float input. Keys
            are the data frame's column names, or `"input_name[index]"`.
        top_signal: The name of the signal with the largest amount.
        top_column: The name of the column with the largest amount, or `""` if none is positive.
    """

    signals: dict[str, np.ndarray]
    columns: dict[str, np.ndarray]
    top_signal: np.ndarray
    top_column: np.ndarray


class OODExplainer:
    """Scores arrays of inputs, with and without each column."""

    def __init__(self, layer: PredictionLayer, cache: InferenceFunctionCache) -> None:
        if layer.detector is None or not layer.has_fitted_detector:
            raise ValueError(
                "`explain_ood` requires a fitted OOD detector. Build the model with "
                "`distance_aware=True`, and call `fit` or `adapt`."
            )
        self._layer = layer
        self._detector = layer.detector
        self._cache = cache
        self._extractor = cache.feature_extractor

    def explain_rows(self, x: Tree) -> OODExplanation:
        batches = iterate_batches(x, None, self._extractor.specs)
        signals, columns = concatenate_batches(self._explain_batch(x) for x, _, _ in batches)
        row_count = len(signals[self._detector.distances[0].name])
        return {
            "signals": signals,
            "columns": columns,
            "top_signal": _select_top_names(signals, row_count),
            "top_column": _select_top_names(columns, row_count),
        }

    def _explain_batch(self, x: Tree) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        contributions, deviations = self._score_rows(x)
        sizes = {
            x.name: x.num_scores for x in (*self._detector.distances, *self._detector.confidences)
        }
        parts = np.split(contributions, np.cumsum(list(sizes.values()))[:-1], axis=1)
        signals = {name: part.sum(axis=1) for name, part in zip(sizes, parts, strict=True)}
        if deviations is not None:
            signals["range_check"] = _compute_range_excess(deviations).max(axis=1)
        return signals, dict(self._explain_columns(x, contributions.sum(axis=1), deviations))

    def _score_rows(self, x: Tree) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns the scores' terms at each example's most unusual position, and the deviations."""
        layer, detector = self._layer, self._detector

        def compute_signals(inputs: BackboneOutputs, mask: Tensor) -> Tree:
            logits = layer.heads.compute_corrected_logits(inputs.flatten_features())
            summary = detector.summarize_inputs(inputs.member_inputs, inputs.raw_inputs)
            features = [inputs.features[index] for index in layer.detector_indices]
            return *detector.compute_signals(features, summary, logits.midpoints), mask

        fusion, weighting = detector.fusion.get_arrays(), detector.weighting.get_arrays()
        signals, deviations, mask = self._cache.run_batch("explain", compute_signals, x)
        scores = _fusion.standardize_signals(fusion, weighting, signals)
        terms = _fusion.compute_contributions(fusion, weighting, scores) * mask[..., None]
        terms = np.nan_to_num(terms).reshape(len(terms), -1, terms.shape[-1])
        return terms[np.arange(len(terms)), terms.sum(axis=2).argmax(axis=1)], deviations

    def _explain_columns(
        self, x: Tree, totals: np.ndarray, deviations: np.ndarray | None
    ) -> Iterator[tuple[str, np.ndarray]]:
        """A column's amount is its range score, or the decrease once it is set to its median."""
        if deviations is None or self._detector.range_check is None:
            return
        extractor, ranges = self._extractor, self._detector.ranges
        anchors = self._detector.range_check.get_arrays().anchors
        column_names = extractor.schema.get_columns() or {}
        arrays = tree.flatten(x)
        inputs = {id(symbol): index for index, symbol in enumerate(tree.flatten(extractor.inputs))}
        symbols = extractor.outputs.member_inputs + extractor.outputs.raw_inputs
        end = 0
        for symbol, (kind, count, size_count) in zip(symbols, ranges, strict=True):
            start, end = end, end + 2 * (count + size_count)
            if (index := inputs.get(id(symbol))) is None:  # An output of the shared model.
                continue
            excess = _compute_range_excess(deviations[:, start:end])
            excess = excess.reshape(len(totals), 2, -1).max(axis=1)
            names = column_names.get(symbol.name) or [f"{symbol.name}[{i}]" for i in range(count)]
            for column, name in enumerate(names):
                amounts = excess[:, column]
                if kind == "grid":
                    amounts = np.maximum(amounts, excess[:, count + column])
                elif kind == "table":
                    replaced = np.array(arrays[index], "float32").reshape(len(totals), -1)
                    replaced[:, column] = anchors[start + column]
                    changed = [*arrays]
                    changed[index] = replaced.reshape(arrays[index].shape)
                    terms, _ = self._score_rows(tree.pack_sequence_as(x, changed))
                    amounts = np.maximum(amounts, totals - terms.sum(axis=1))
                yield name, amounts


def _compute_range_excess(deviations: np.ndarray) -> np.ndarray:
    """A non-finite value gets the highest score."""
    deviations = np.nan_to_num(deviations, nan=1e9).clip(-1, 1e9)
    return _fusion.compute_range_score(deviations[..., None])[..., 0].clip(0, MAX_OOD_SCORE)


def _select_top_names(amounts: dict[str, np.ndarray], row_count: int) -> np.ndarray:
    values = np.stack([np.zeros(row_count), *amounts.values()])
    return np.array(["", *amounts])[values.argmax(axis=0)]
