"""The values that `fit` and `evaluate` report: the loss, its terms, and the user's metrics."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence

import keras
from keras import metrics, ops

from keras_credal._backend import Tensor, Tree, to_numpy
from keras_credal._backend._workarounds import is_from_logits
from keras_credal._heads import Heads
from keras_credal._tasks import CredalBounds
from keras_credal._tasks._multiclass import THRESHOLD_METRICS
from keras_credal.layers._interval_kinds import mark_intervals
from keras_credal.losses._credal_loss import count_weighted_rows
from keras_credal.metrics._interval_metrics import IntervalMetric


class LossTracker(keras.metrics.Metric):
    """The running means per member of several losses, in one variable and so in one update."""

    def __init__(self, names: Sequence[str], num_members: int) -> None:
        super().__init__(name="loss")
        self.names = tuple(names)
        self.num_members = num_members
        self.sums = self.add_variable((len(names) + 1,), "zeros", name="_".join([*names, "sums"]))

    def update_state(self, losses: Sequence[Tensor], weights: Tensor) -> None:
        factor = count_weighted_rows(weights) / self.num_members
        self.sums.assign_add(ops.stack([*(x * factor for x in losses), ops.sum(ops.sign(weights))]))

    def reset_state(self) -> None:
        self.sums.assign(ops.zeros(self.sums.shape))

    def result(self) -> dict[str, Tensor]:
        """With no rows the means are NaN, since callbacks would take 0 for the best loss."""
        sums = self.sums.value
        return dict(zip(self.names, ops.unstack(sums / sums[-1]), strict=False))


class TrainingLogs:
    """The loss trackers, and the metrics that `compile` received, by their names in the logs."""

    def __init__(self, heads: Heads, unweighted: Tree, weighted: Tree) -> None:
        self._task = heads.task
        self.arguments = {"metrics": unweighted, "weighted_metrics": weighted}
        self.loss = LossTracker(["loss"], heads.num_members)
        self.terms = LossTracker(heads.loss_names, heads.num_members)
        self.skipped_steps = self.loss.add_variable((), "zeros", name="skipped_steps")
        self.metrics: dict[str, keras.Metric] = {}
        self._weighted_names = set()
        for is_weighted, group in [(False, unweighted), (True, weighted)]:
            for metric in map(self._build_metric, keras.tree.flatten(group or [])):
                names = [metric.name, *[f"weighted_{metric.name}"] * is_weighted]
                names += [f"{metric.name}_{n}" for n in range(1, len(self.metrics) + 1)]
                name = next(name for name in names if name not in self.metrics)
                self.metrics[name] = metric
                if is_weighted:
                    self._weighted_names.add(name)

    def update_metrics(
        self, y: Tensor, outputs: dict[str, Tensor], weights: Tensor, mask: Tensor
    ) -> None:
        """Takes `y` and `mask` in the shape of the labels, and `(rows,)` weights."""
        bounds = CredalBounds(*(outputs[key] for key in ("lower", "upper", "probabilities")))
        y = ops.reshape(y, (-1, *y.shape[mask.ndim :]))
        mask = ops.reshape(mask, (-1,)) if mask.ndim > 1 else None
        for name, metric in self.metrics.items():
            row_weights = weights if name in self._weighted_names else mask
            if row_weights is not None and isinstance(metric, THRESHOLD_METRICS):
                row_weights = row_weights[:, None]
            inputs = self._task.format_metric_inputs(metric, y, bounds)
            if isinstance(metric, IntervalMetric):
                mark_intervals(inputs[1], are_logits=False)
            metric.update_state(*inputs, sample_weight=row_weights)

    @contextlib.contextmanager
    def warn_of_skipped_steps(self) -> Iterator[None]:
        initial_count = float(to_numpy(self.skipped_steps))
        yield
        if count := round(float(to_numpy(self.skipped_steps)) - initial_count):
            warnings.warn(
                f"{count} training step(s) were skipped, because the loss or a gradient was NaN "
                "or infinite; they changed no weight. Look for an input that the backbone cannot "
                "process, such as an empty sequence that is averaged, or lower the learning rate.",
                stacklevel=1,
            )

    def _build_metric(self, identifier: str | keras.Metric) -> keras.Metric:
        if identifier in ("accuracy", "acc"):
            return self._task.make_accuracy_metric(identifier)
        metric = metrics.get(identifier)
        if not isinstance(metric, keras.Metric):
            metric = metrics.MeanMetricWrapper(metric, name=metric.__name__)
        if isinstance(identifier, str):
            metric.name = identifier
        if is_from_logits(metric):
            raise ValueError(
                f"Metrics of a credal model receive probabilities, so {metric.name!r} must not "
                "have `from_logits=True`."
            )
        if not metric.variables:  # Some create theirs in the first update. JAX needs them now.
            rows = ops.eye(self._task.num_classes)[:2]
            bounds = CredalBounds(rows, rows, rows)
            metric.update_state(*self._task.format_metric_inputs(metric, rows, bounds))
            metric.reset_state()
        return metric
