"""One credal network."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, Self

import keras
import numpy as np

from keras_credal._heads import validate_interval_level
from keras_credal._heads._interval_heads import IntervalHeads, MemberOptions
from keras_credal._tasks._factory import make_task
from keras_credal.layers._interval_dense import IntervalDense, validate_num_classes
from keras_credal.losses._credal_loss import validate_delta, validate_label_smoothing
from keras_credal.models._assembly import build_feature_extractor, build_prediction_layer
from keras_credal.models._backbones import get_model_output, validate_no_softmax
from keras_credal.models._model import CredalModel

_DEFAULT_WIDTH_RANK = 16


@keras.saving.register_keras_serializable(package="keras_credal")
class CreNet(CredalModel):
    """A backbone with an interval head, trained on a distributionally robust loss.

    `distance_aware=False, sharpen=False, normalize="batch"` is the method as published.

    Args:
        backbone: A model from `keras.Input` to features `(batch, ..., width)`.
        num_classes: At least two.
        class_names: Strings or integers, one for each class in the order of the outputs. Labels
            and `class_weight` may then use them.
        multi_label: Whether an example can have any number of the classes, as labels. Each label
            then has its own binary credal set.
        delta: The fraction of each batch, by largest loss, that trains the lower bounds.
        renormalize: As in `CredalCrossentropy`.
        label_smoothing: The weight of the uniform distribution that the loss mixes into each
            label; in [0, 1).
        interval_level: The approximate probability that an interval contains its class's true
            probability, given the training data. It does not affect `probabilities`.
        distance_aware: Whether an out-of-distribution (OOD) detector scores the inputs, and gives
            those far from the training data the vacuous set.
        sharpen: Whether `adapt` refits the midpoints and the half-widths, which gives the bounds
            that meaning. Otherwise they are as trained, and `interval_level` has no effect.
        normalize: As in `IntervalDense`.
        width_rank: As in `IntervalDense`. `"auto"` limits it if there are over 256 classes and 128
            features, and `sharpen` replaces the trained half-widths.
        allow_missing: Whether NaN and infinite inputs are left to the backbone. Otherwise such
            a row gets the vacuous set.

    Attributes:
        backbone: The model that outputs the features.
        head: The `IntervalDense` layer.

    References:
        Wang et al., "Credal Deep Ensembles for Uncertainty Quantification", NeurIPS 2024.

    Example:
        >>> backbone = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8)])
        >>> CreNet(backbone, num_classes=3).output["lower"].shape
        (None, 3)
    """

    unsaved_attributes = ("head",)

    def __init__(
        self,
        backbone: keras.Model,
        num_classes: int,
        *,
        class_names: Sequence[str] | Sequence[int] | None = None,
        multi_label: bool = False,
        delta: float = 0.5,
        renormalize: bool = False,
        label_smoothing: float = 0.0,
        interval_level: float = 0.9,
        distance_aware: bool = True,
        sharpen: bool = True,
        normalize: bool | Literal["batch"] = True,
        width_rank: int | Literal["auto"] | None = "auto",
        allow_missing: bool = False,
        **kwargs: Any,
    ) -> None:
        width = get_model_output(backbone).shape[-1]
        validate_no_softmax(backbone)
        if multi_label and renormalize:
            raise ValueError(
                "`renormalize=True` scales the bounds of all classes to sum to 1, so it cannot be "
                "combined with `multi_label=True`. Omit `renormalize`."
            )
        smoothing = validate_label_smoothing(label_smoothing)
        level = validate_interval_level(interval_level)
        options = MemberOptions(
            validate_delta(delta), renormalize, distance_aware, sharpen, smoothing, level
        )
        if width_rank == "auto":
            is_large = validate_num_classes(num_classes) > 256 and width > 128
            width_rank = _DEFAULT_WIDTH_RANK if sharpen and is_large else None
        head = IntervalDense(num_classes, normalize=normalize, width_rank=width_rank)
        head.build((None, width))
        task = make_task(head.units, class_names, multi_label)
        assert head.bias is not None
        is_midpoint = np.arange(head.bias.shape[0]) < head.units
        head.bias.assign(np.where(is_midpoint, task.initial_logit, 0))
        heads = IntervalHeads(task, [head], [options])
        extractor = build_feature_extractor([backbone])
        size = backbone.count_params() + head.count_params() if distance_aware else None
        layer = build_prediction_layer(extractor, heads, [0], size, allow_missing)
        super().__init__(extractor, layer, **kwargs)
        self.backbone = backbone
        self.allow_missing = allow_missing

    @property
    def _options(self) -> MemberOptions:
        return self._prediction_layer.heads.options[0]

    @property
    def head(self) -> IntervalDense:
        return self._prediction_layer.heads.trained_layers[0]

    @property
    def delta(self) -> float:
        return self._options.delta

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "backbone": keras.saving.serialize_keras_object(self.backbone),
            "num_classes": self.num_classes,
            "multi_label": self.multi_label,
            **dataclasses.asdict(self._options),
            "normalize": self.head.normalize,
            "width_rank": self.head.width_rank,
            "allow_missing": self.allow_missing,
            "head_trainable": self.head.trainable,
        }

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict[str, object] | None = None
    ) -> Self:
        config = {"width_rank": None} | config  # Formats 1 and 2 have no limit.
        # Setting the model's own `trainable` would also unfreeze what is frozen in the backbone.
        head_trainable = config.pop("head_trainable", True)
        model = super().from_config(config, custom_objects)
        model.head.trainable = head_trainable
        return model
