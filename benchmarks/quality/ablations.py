"""Disables each signal and each ranking constant of the OOD detector, on the validation splits.

It converts the networks that `python -m benchmarks.quality --validation --methods plain` saved.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import keras
import numpy as np

import keras_credal as kc
from benchmarks.quality.sources import Sources
from benchmarks.quality.summary import compute_detection_error
from benchmarks.quality.tasks import HELD_OUT, TASKS
from benchmarks.tables import format_table
from keras_credal._ood import _detector, _distance, _fusion, _prototypes, _weighting


def _remove_signal(signal_type: type) -> AbstractContextManager:
    remaining = [x for x in _detector.SIGNAL_TYPES if x is not signal_type]
    return patch.object(_detector, "SIGNAL_TYPES", remaining)


def _replace_weights(indices: slice, value: float) -> AbstractContextManager:
    compute_original = _weighting.compute_gini_coefficients

    def compute_weights(known: np.ndarray, unknown: np.ndarray) -> np.ndarray:
        weights = compute_original(known, unknown)
        weights[indices] = value
        return weights

    return patch.object(_weighting, "compute_gini_coefficients", compute_weights)


VARIANTS: dict[str, Callable[[], AbstractContextManager]] = {
    "nothing": nullcontext,
    "the features' weights": partial(_replace_weights, slice(2), 0),
    "the downsampled input": partial(_remove_signal, _detector.DownsampledInputDistance),
    "the filter responses": partial(_remove_signal, _detector.FilterResponseDistance),
    "confidence": partial(_replace_weights, slice(-_detector.LogitMargin.num_scores, None), 0),
    "weights for each model": partial(_replace_weights, slice(None), 1),
    "the gain on confidence": partial(patch.object, _weighting, "_CONFIDENCE_GAIN", 0),
    "the lower slope below the median": partial(patch.object, _fusion, "_NEGATIVE_SLOPE", 1.0),
    "the steep floor below outliers": partial(patch.object, _fusion, "_OUTLIER_SLOPE", 1.0),
    "the limit on a step's tail": partial(patch.object, _fusion, "_MAX_TAIL_SCORE", 1e9),
    "soft clipping": partial(patch.object, _prototypes, "_CLIP", 100.0),
    "the discount for wide prototypes": partial(patch.object, _prototypes, "_RADIUS_DISCOUNT", 0),
    "the features' ridge": partial(
        patch.object,
        _distance.FeatureDistance,
        "metric",
        _distance.FeatureDistance.metric._replace(ridge=0.01),
    ),
}


def run_benchmark() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="directory of <name>.npz files")
    parser.add_argument("--results", type=Path, default=Path("benchmarks/results"))
    args = parser.parse_args()
    sources = Sources(args.data, args.results / "features", None)
    aurocs = defaultdict(list)
    for name, load_task in TASKS.items():
        path = args.results / "validation" / f"{name}-plain-0.keras"
        if name in HELD_OUT or not path.exists():
            continue
        print(name, file=sys.stderr, flush=True)
        split, classifier = load_task(sources, True).split, keras.saving.load_model(path)
        for variant, disable_part in VARIANTS.items():
            with disable_part():
                model = kc.from_classifier(classifier, split.x, split.y, verbose=0)
                scores = model.predict(split.get_queries(), verbose=0)["ood_score"]
            aurocs[variant] += map(np.array, split.compute_aurocs(scores).values())
    rows = [[name, str(len(x)), f"{compute_detection_error(x):.2%}"] for name, x in aurocs.items()]
    print(format_table(["Disabled", "Pairs", "Detection error"], rows))


if __name__ == "__main__":
    run_benchmark()
