"""An interval head in inference: two affine maps, of which a graph can omit the unused one."""

from collections.abc import Sequence
from typing import NamedTuple

from keras import ops

from keras_credal._backend import Tensor
from keras_credal.ops._softmax import compute_softplus


class LogitMaps(NamedTuple):
    """The maps from features to midpoints, and to half-widths before softplus."""

    kernel: Tensor
    bias: Tensor
    width_kernel: Tensor
    width_bias: Tensor
    width_basis: Tensor | None = None
    """If present, it projects the features for `width_kernel`."""


def apply_logit_maps(
    maps: Sequence[LogitMaps], features: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Returns midpoints and half-widths, each `(heads, rows, units)`."""
    midpoints, raw_widths = [], []
    for head, x in zip(maps, features, strict=True):
        midpoints.append(ops.matmul(x, head.kernel) + head.bias)
        projections = x if head.width_basis is None else ops.matmul(x, head.width_basis)
        raw_widths.append(ops.matmul(projections, head.width_kernel) + head.width_bias)
    return ops.stack(midpoints), compute_softplus(ops.stack(raw_widths))
