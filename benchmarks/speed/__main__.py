"""Runs the speed benchmark. Use an otherwise idle machine."""

import argparse
import sys

from benchmarks.speed import (
    entropies,
    familiarity,
    fast_paths,
    features,
    inference,
    loading,
    multilabel,
    scaling,
    timing,
    training,
)
from benchmarks.tables import describe_environment, format_table

PARTS = {
    part.__name__.rpartition(".")[2]: part
    for part in (
        inference,
        training,
        loading,
        multilabel,
        fast_paths,
        familiarity,
        entropies,
        features,
        scaling,
    )
}


def run_benchmark() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for peer in ("probly", "pytorch-ood"):
        parser.add_argument(f"--{peer}", help=f"interpreter with {peer}; default: skip its rows")
    parser.add_argument("--fits", type=int, default=3, help="repetitions of each fit")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()
    print(describe_environment())
    for name in args.parts:
        rows = []
        for row in PARTS[name].measure_all(args):
            print(*row, sep=" | ", file=sys.stderr, flush=True)
            rows.append(row)
        header = getattr(PARTS[name], "HEADER", timing.HEADER)
        title = name.replace("_", " ").capitalize()
        print(f"### {title}\n\n{format_table(header, rows)}", flush=True)


if __name__ == "__main__":
    run_benchmark()
