"""The heads of one or more CreNets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import keras
from keras import ops

from keras_credal._backend import ExportTarget, Tensor, to_numpy
from keras_credal._heads import Heads, HeadSample
from keras_credal._heads._corrected_head import CorrectedHead, read_maps
from keras_credal._heads._correction import (
    MemberFit,
    compute_half_widths,
    estimate_shared_bias,
    fit_half_widths,
    fit_midpoints,
)
from keras_credal._tasks import Logits, LossOptions, Task
from keras_credal.layers import IntervalDense
from keras_credal.layers._interval_dense import compute_interval_logits
from keras_credal.layers._intervals import prefix_keys
from keras_credal.layers._logit_maps import LogitMaps, apply_logit_maps


@dataclass(frozen=True)
class MemberOptions:
    """The arguments of `CreNet` that are used after its construction."""

    delta: float
    renormalize: bool
    distance_aware: bool
    sharpen: bool
    label_smoothing: float = 0.0
    interval_level: float = 0.9


class IntervalHeads(Heads):
    """An ensemble shares the trained layers with its members, but not the corrected ones.

    Attributes:
        corrected_layers: If any member has `sharpen`, a `CorrectedHead` for each, which
            replaces the trained one in the outputs. Until `adapt`, it computes the same.
        row_count: The number of training rows at the last `adapt`, or 0.
    """

    loss_names = ("upper_loss", "lower_loss")

    def __init__(
        self,
        task: Task,
        layers: Sequence[IntervalDense],
        options: Sequence[MemberOptions],
        aggregation: str = "mean",
        has_point_estimate: bool = False,
    ) -> None:
        loss_options = LossOptions(
            tuple(x.delta for x in options),
            tuple(x.renormalize for x in options),
            tuple(x.label_smoothing for x in options),
        )
        super().__init__(task, loss_options, any(x.sharpen or x.distance_aware for x in options))
        self.trained_layers = list(layers)
        self.options = tuple(options)
        self.aggregation = aggregation
        self.fitted_feature_indices = tuple(i for i, x in enumerate(options) if x.sharpen)
        self.has_point_estimate = has_point_estimate or bool(self.fitted_feature_indices)
        self.corrected_layers = [
            CorrectedHead(x, f"corrected_{i}")
            for i, x in enumerate(layers)
            if self.fitted_feature_indices
        ]
        self.row_count = self.add_state("row_count", ())

    def get_keyed_weights(self) -> dict[str, keras.Variable]:
        weights = {"correction.row_count": self.row_count}
        for name, layers in (
            ("dense", self.trained_layers),
            ("correction.head", self.corrected_layers),
        ):
            for index, layer in enumerate(layers):
                weights |= prefix_keys(f"{name}_{index}", {x.name: x for x in layer.weights})
        return weights

    def compute_logits(
        self,
        features: Sequence[Tensor],
        training: bool = False,
        sample_mask: Tensor | None = None,
        target: ExportTarget = ExportTarget.NONE,
    ) -> Logits:
        layers = self.trained_layers
        return Logits(*compute_interval_logits(layers, features, training, sample_mask, target))

    def compute_corrected_logits(
        self, features: Sequence[Tensor], target: ExportTarget = ExportTarget.NONE
    ) -> Logits:
        if not self.corrected_layers:
            return self.compute_logits(features, target=target)
        return Logits(*apply_logit_maps([x.get_maps() for x in self.corrected_layers], features))

    def aggregate_bounds(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        if self.aggregation == "union":
            return super().aggregate_bounds(lower, upper)
        # `mean` may multiply by a rounded reciprocal. Division keeps a bound of 1 exact.
        return ops.sum(lower, axis=0) / self.num_members, ops.sum(upper, axis=0) / self.num_members

    def fit_correction(self, sample: HeadSample, members: Mapping[int, Self]) -> None:
        if not self.corrected_layers:
            return
        sample = sample.with_earlier_rows(float(to_numpy(self.row_count)))
        trained = [read_maps(x) for x in self.trained_layers]
        fits = {}
        for index in self.fitted_feature_indices:
            features = sample.features[index]
            logits = features @ trained[index].kernel + trained[index].bias
            fits[index] = fit_midpoints(self.task, features, logits, sample)
        bias = estimate_shared_bias(self.task, list(fits.values()), sample)
        self._assign_layers(trained, fits, bias, sample.population_size)
        for index in members.keys() & fits.keys():
            members[index]._assign_layers(
                [trained[index]], {0: fits[index]}, bias, sample.population_size
            )

    def _assign_layers(
        self,
        trained: Sequence[LogitMaps],
        fits: Mapping[int, MemberFit],
        squared_bias: float,
        row_count: float,
    ) -> None:
        levels = {self.options[index].interval_level for index in fits}
        half_widths = {
            level: compute_half_widths(list(fits.values()), level, squared_bias) for level in levels
        }
        for index, layer in enumerate(self.corrected_layers):
            maps = trained[index]
            if fit := fits.get(index):
                maps = LogitMaps(
                    fit.scale * maps.kernel + fit.residual.kernel,
                    fit.scale * maps.bias + fit.residual.bias,
                    *fit_half_widths(fit, half_widths[self.options[index].interval_level]),
                    fit.components.basis,
                )
            layer.assign_maps(maps)
        self.row_count.assign(row_count)

    def reset_correction(self) -> None:
        self._copy_layers(self.trained_layers, 0)

    def copy_from_members(self, members: Sequence[Self]) -> None:
        """Gives an ensemble each member's own correction, until its first `adapt`."""
        if row_count := max(float(to_numpy(member.row_count)) for member in members):
            sources = [(x.corrected_layers or x.trained_layers)[0] for x in members]
            self._copy_layers(sources, row_count)

    def _copy_layers(
        self, sources: Sequence[IntervalDense | CorrectedHead], row_count: float
    ) -> None:
        for layer, source in zip(self.corrected_layers, sources, strict=False):
            layer.assign_maps(read_maps(source))
        self.row_count.assign(row_count)
