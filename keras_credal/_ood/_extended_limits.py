"""Widens the limits of a fitted range check."""

from collections.abc import Sequence

import numpy as np

from keras_credal._ood._columns import SortedColumns
from keras_credal._ood._range_check import (
    HEADROOM,
    Extremes,
    Limits,
    compute_normalized_deviations,
    fit_limits,
)
from keras_credal._ood._signal import NEAR_ZERO


def extend_limits(
    limits: Limits, inputs: Sequence[Extremes], extremes: Sequence[np.ndarray], repeats: np.ndarray
) -> Limits:
    """Widens each limit that at least five of the new examples approach or exceed."""
    new = fit_limits(inputs, extremes, repeats)
    deviations = SortedColumns(compute_normalized_deviations(limits, extremes, np))
    should_widen = deviations.get_local_means(deviations.counts) > 1 / HEADROOM
    # Previous rows must stay in range, so neither the anchor nor the limit may move inwards.
    anchors = np.where(
        (new.anchors - limits.anchors) * limits.slopes > 0, new.anchors, limits.anchors
    )
    old_span, new_span = (x.anchors - anchors + 1 / x.slopes for x in (limits, new))
    spans = np.where((new_span - old_span) * limits.slopes > 0, new_span, old_span)
    slopes = np.where(new.slopes == np.float32(NEAR_ZERO), NEAR_ZERO, 1 / spans)
    return Limits(
        np.where(should_widen, anchors, limits.anchors),
        np.where(should_widen, slopes, limits.slopes),
    )
