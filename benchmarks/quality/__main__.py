"""Runs the quality benchmark. Each completed run is saved, so a second invocation resumes."""

import argparse
from pathlib import Path

from benchmarks.quality import baselines, credal, summary
from benchmarks.quality.runner import Runner
from benchmarks.quality.sources import Sources
from benchmarks.quality.tasks import HELD_OUT, TASKS
from benchmarks.tables import describe_environment

# In dependency order: `plain` and `ensemble` save the models that later methods load.
KERAS_METHODS = {
    "plain": baselines.evaluate_plain_ensemble,
    "ensemble": credal.evaluate_ensemble,
    "head": credal.evaluate_head_ablation,
    "calibrated": credal.evaluate_calibrated_ensemble,
    "student": credal.evaluate_student,
    "classifier": credal.evaluate_converted_classifier,
    "entropy": credal.evaluate_classifier_entropy,
}
PEER_METHODS = {"detectors": Runner.run_detectors, "limits": Runner.run_risk_control}


def run_benchmark() -> None:
    methods = [*KERAS_METHODS, *PEER_METHODS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, help="interpreter with pytorch-ood and MAPIE")
    parser.add_argument(
        "--data", type=Path, help="directory of <name>.npz files; default: download"
    )
    parser.add_argument("--results", type=Path, default=Path("benchmarks/results"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--tasks", nargs="+", choices=TASKS)
    parser.add_argument(
        "--methods",
        nargs="*",
        choices=methods,
        default=methods,
        help="head, calibrated and student require a run of ensemble; "
        "classifier, entropy, detectors and limits require a run of plain",
    )
    parser.add_argument("--validation", action="store_true", help="use no test data")
    args = parser.parse_args()
    if args.data and not args.data.is_dir():
        parser.error(f"--data must be an existing directory. Received: {args.data}")
    task_names = args.tasks or [
        name for name in TASKS if not (args.validation and name in HELD_OUT)
    ]
    sources = Sources(args.data, args.results / "features", args.peer)
    runner = Runner(sources, args.results, args.validation)

    for seed in args.seeds:
        for task_name in task_names:
            for name, method in KERAS_METHODS.items():
                if name in args.methods:
                    runner.run_method(name, method, task_name, seed)
        for name, run_peer_method in PEER_METHODS.items():
            if name in args.methods:
                run_peer_method(runner, task_names, seed)
    runs = summary.read_runs(runner.output_directory, task_names)
    print(describe_environment(), *summary.format_tables(runs), sep="\n")


if __name__ == "__main__":
    run_benchmark()
