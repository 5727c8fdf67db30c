"""Runs pytorch-ood's detectors. Input keys are `<job>/<name>`, output keys `<job>/<detector>`.

A job has training features `x` with labels `y`, the features `queries` to score, and the last
layer's `kernel` and `bias`. A job without a last layer is tabular, and runs only KNN.
"""

import sys
from collections.abc import Iterator

import numpy as np
import torch
from pytorch_ood import detector as ood
from pytorch_ood.api import FeaturesDetector
from torch.nn.functional import normalize

# The first value of each had the lowest detection error on the validation splits.
KNN_NEIGHBOURS = (1, 5, 50)
NNGUIDE_NEIGHBOURS = (1, 10, 50)
VIM_DIM_FRACTIONS = (0.5, 0.125, 0.25, 0.75)

Scores = Iterator[tuple[str, torch.Tensor]]


def compute_scores(job: dict[str, torch.Tensor], search: bool) -> Scores:
    """Yields scores by detector. With `search`, runs every setting as `<detector>: <setting>`."""
    x = job["x"].double()
    y = job["y"]
    queries = job["queries"].double()
    setting_count = None if search else 1

    def run_detector(
        name: str, detector: FeaturesDetector, setting: str
    ) -> tuple[str, torch.Tensor]:
        name = f"{name}: {setting}" if search else name
        return name, detector.fit_features(x.float(), y).predict_features(queries.float())

    for k in KNN_NEIGHBOURS[:setting_count]:
        yield run_detector("KNN", ood.KNN(None, k, normalize=False), f"k={k}")
    if "kernel" not in job:
        return
    for k in KNN_NEIGHBOURS[:setting_count]:
        yield run_detector("KNN, unit features", ood.KNN(None, k, normalize=True), f"k={k}")
    kernel = job["kernel"].float()
    bias = job["bias"].float()
    for k in NNGUIDE_NEIGHBOURS[:setting_count]:
        nnguide = ood.NNGuide(None, lambda features: features @ kernel + bias, k)
        yield run_detector("NNGuide", nnguide, f"k={k}")
    for fraction in VIM_DIM_FRACTIONS[:setting_count]:
        vim = ood.ViM(None, int(fraction * len(kernel)), kernel.T, bias)
        yield run_detector("ViM", vim, f"d={fraction}")
    head = torch.nn.Linear(*kernel.shape, dtype=torch.float32)
    head.load_state_dict({"weight": kernel.T, "bias": bias})
    yield "fDBD", ood.fDBD(None, head).fit_features(x).predict_features(queries)
    logits = queries @ kernel.double() + bias
    yield "MSP", ood.MaxSoftmax(None).predict_logits(logits)
    yield "energy", ood.EnergyBased(None).predict_logits(logits)
    yield "RMD", ood.RMD(None).fit_features(x, y).predict_features(queries)
    yield "Mahalanobis", ood.Mahalanobis(None).fit_features(x, y).predict_features(queries)
    unit_mahalanobis = ood.Mahalanobis(None).fit_features(normalize(x), y)
    yield "Mahalanobis, unit features", unit_mahalanobis.predict_features(normalize(queries))


if __name__ == "__main__":
    input_path, output_path, split_name = sys.argv[1:]
    # Inactive ReLU units make the covariance matrices too ill-conditioned for float32.
    torch.set_default_dtype(torch.float64)
    jobs: dict[str, dict[str, torch.Tensor]] = {}
    for key, array in np.load(input_path).items():
        job, name = key.split("/")
        jobs.setdefault(job, {})[name] = torch.from_numpy(array)
    results = {
        f"{job}/{name}": values.numpy()
        for job, arrays in jobs.items()
        for name, values in compute_scores(arrays, search=split_name == "validation")
    }
    np.savez(output_path, **results)
