"""Runs the benchmark of false refusals, and prints each case's means over the seeds."""

import argparse
import sys
from pathlib import Path

import keras
import numpy as np

from benchmarks.refusals.cases import CASES
from benchmarks.refusals.runner import Rates, Result, run_case
from benchmarks.tables import describe_environment, format_table

_HEADER = [
    "Case",
    *("Refused", "Overall", "Limit", "Noise"),
    *("Calibrated: refused", "Overall", "Limit", "Noise"),
    *("Accuracy", "Without detector", "Rates within limits"),
]


def format_row(name: str, results: list[Result]) -> list[str]:
    stages = [Rates(*x) for x in np.mean([(x.uncalibrated, x.calibrated) for x in results], axis=0)]
    accuracies = np.mean([(x.accuracy, x.plain_accuracy) for x in results], axis=0)
    values = [value for x in stages for value in (x.protected, x.overall, x.limit, x.noise)]
    is_within = all(x.protected <= x.limit for x in stages)
    return [
        name,
        *(f"{value:.3f}" for value in (*values, *accuracies)),
        "yes" if is_within else "no",
    ]


def run_benchmark() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="directory of <name>.npz files")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    rows = []
    for name in args.cases:
        results = []
        for seed in args.seeds:
            keras.utils.set_random_seed(seed)
            rng = np.random.default_rng(seed)
            results.append(run_case(CASES[name](args.data, rng), rng))
        rows.append(format_row(name, results))
        print(*rows[-1], file=sys.stderr, flush=True)
    print(describe_environment(), format_table(_HEADER, rows), sep="\n")


if __name__ == "__main__":
    run_benchmark()
