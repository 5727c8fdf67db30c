"""The signal on high-frequency content of images and sensor windows, which downsampling removes.

Blur, noise and a different camera or sensor change the filter responses, even if the low
frequencies are unchanged. Shapes exclude the batch axis.
"""

import math
from typing import Self

import numpy as np
from keras import ops

from keras_credal._backend import Tensor
from keras_credal._ood._distance import PrototypeSignal
from keras_credal._ood._downsampled_input import MAX_CHANNELS
from keras_credal._ood._prototypes import Metric, Size
from keras_credal._ood._signal import DetectorLayout, Shape
from keras_credal.ops._numerics import FLOAT16_MIN_NORMAL

_FILTERS = np.array([[1 / 3, 1 / 3, 1 / 3], [1 / 2, 0, -1 / 2], [1 / 4, -1 / 2, 1 / 4]])
"""Mean, first and second difference. Gains are at most 1, so responses cannot overflow float16."""

_MIN_PATCHES, _MAX_PATCHES = 64, 256
"""Fewer patches give noisy means. Above the maximum, a stride bounds the cost."""

_NOISE_FLOOR = 1e-3
"""Responses below this fraction of a channel's mean magnitude can be rounding errors."""

_RANK, _PROTOTYPE_COUNT = 32, 56


class FilterResponseDistance(PrototypeSignal):
    """Scores the high-frequency content of images and of windows of sensor readings."""

    metric = Metric(ridge=0.03, has_one_unit=True)

    @classmethod
    def from_layout(cls, layout: DetectorLayout, budget: float) -> Self | None:
        width = sum(map(count_filter_responses, layout.member_inputs))
        return (
            cls(layout, Size(width, min(width, _RANK), _PROTOTYPE_COUNT), "filter_responses")
            if width
            else None
        )

    def summarize_inputs(self, member_inputs: list[Tensor]) -> Tensor:
        pairs = zip(member_inputs, self.layout.member_inputs, strict=True)
        parts = [
            compute_filter_responses(x, shape)
            for x, shape in pairs
            if count_filter_responses(shape)
        ]
        return ops.concatenate(parts, axis=1) if parts[1:] else parts[0]


def get_grid_shape(shape: Shape) -> tuple[int, int, int] | None:
    """Returns height, width and channels, or `None` unless `shape` is a supported static grid."""
    sizes = [length or 0 for length in shape]
    if len(sizes) == 2 and sizes[-1] > MAX_CHANNELS:
        sizes.append(1)
    if len(sizes) < 2 or sizes[-1] > MAX_CHANNELS:
        return None
    image = math.prod(sizes[:-2]), sizes[-2], sizes[-1]
    return image if all(image) and _count_patches(image, 1) >= _MIN_PATCHES else None


def _get_filters(length: int) -> np.ndarray:
    return _FILTERS if length >= len(_FILTERS) else np.ones((1, 1))


def _count_patches(image: tuple[int, int, int], stride: int) -> int:
    return math.prod((length - len(_get_filters(length))) // stride + 1 for length in image[:2])


def count_filter_responses(shape: Shape) -> int:
    """Returns the number of responses, or 0 if `shape` is not a grid, as for a table."""
    image = get_grid_shape(shape)
    return (
        0 if image is None else len(_get_filters(image[0])) * len(_get_filters(image[1])) * image[2]
    )


def compute_filter_responses(x: Tensor, shape: Shape) -> Tensor:
    """Returns `(batch, k)` logarithms of each filter's mean absolute response in each channel."""
    image = get_grid_shape(shape)
    assert image is not None
    along_y, along_x = map(_get_filters, image[:2])
    channels = np.eye(image[2])
    kernel = np.einsum("ai,bj,cd->ijcdab", along_y, along_x, channels)
    kernel = kernel.reshape(*kernel.shape[:3], -1).astype("float32")
    stride = next(s for s in range(1, max(image)) if _count_patches(image, s) <= _MAX_PATCHES)
    x = x if shape == image else ops.reshape(x, (-1, *image))
    responses = ops.conv(x, kernel, stride, data_format="channels_last")
    with_floor = np.eye(len(along_y) * len(along_x))
    with_floor[0] += _NOISE_FLOOR
    mixing = np.kron(channels, with_floor).astype("float32")
    magnitudes = ops.mean(ops.abs(responses), axis=(1, 2))
    return ops.log(ops.matmul(magnitudes, mixing) + FLOAT16_MIN_NORMAL)


def compute_noise_responses(ranges: np.ndarray, shape: Shape) -> np.ndarray:
    """Returns the responses to uniform noise, given each channel's peak-to-peak range.

    Only each channel's last filter, of the highest frequency, has one. The others are NaN.
    """
    image = get_grid_shape(shape)
    assert image is not None
    gain = math.prod(np.linalg.norm(_get_filters(length)[-1]) for length in image[:2])
    responses = np.full((image[2], count_filter_responses(shape) // image[2]), np.nan)
    # The mean absolute value of a Gaussian with the filtered noise's variance.
    responses[:, -1] = np.log(gain * ranges / math.sqrt(6 * math.pi) + FLOAT16_MIN_NORMAL)
    return responses.ravel()
