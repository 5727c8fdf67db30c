"""Aggregates the saved results into the tables of the manual."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.quality.baselines import Metrics
from benchmarks.quality.tasks import HELD_OUT
from benchmarks.tables import format_table

PLAIN_ENSEMBLE = "plain ensemble"
BEST_DETECTOR = "best detector for each pair"
BETTER_ON_FEATURES = ("MSP", "energy", "NNGuide", "Mahalanobis", "Mahalanobis, unit features")
"""Detectors that scored higher in validation on pretrained features than on a network over them."""

type Runs = dict[str, dict[str, list[Metrics]]]
"""By method, then by task: the metrics of each seed."""
type Aurocs = dict[tuple[str, str], np.ndarray]
"""By pair of task and unknown set: the AUROC of each seed."""


def read_runs(directory: Path, task_names: Sequence[str]) -> Runs:
    runs: Runs = defaultdict(dict)
    for task in task_names:
        for path in sorted(directory.glob(f"{task}-*.json")):
            for method, metrics in json.loads(path.read_text()).items():
                runs[method].setdefault(task, []).append(metrics)
    return dict(runs)


def compute_detection_error(aurocs: Iterable[np.ndarray]) -> float:
    """Returns the geometric mean of `1 - AUROC`, floored so that easy pairs do not dominate."""
    return float(np.exp(np.mean([np.log(max(1 - seeds.mean(), 0.01)) for seeds in aurocs])))


def _select_best(methods: Iterable[Aurocs]) -> Aurocs:
    """Selects, for each pair, the method with the highest mean AUROC over the seeds."""
    best: Aurocs = {}
    for aurocs in methods:
        best |= {pair: max(x, best.get(pair, x), key=np.mean) for pair, x in aurocs.items()}
    return best


def collect_aurocs(runs: Runs) -> dict[str, Aurocs]:
    """Returns the AUROCs by method, with the variants of each baseline merged."""
    methods = {
        method: {
            (task, unknown): np.array([seed["auroc"][unknown] for seed in seeds])
            for task, seeds in tasks.items()
            for unknown in seeds[0].get("auroc", ())
        }
        for method, tasks in runs.items()
    }
    plain = [methods.pop(name) for name in list(methods) if name.startswith("plain")]
    detectors = {name: methods.pop(name) for name in list(methods) if " on " in name}
    for name, aurocs in detectors.items():
        detector, feature_source = name.split(" on ")
        if feature_source == "network":
            methods[detector] = aurocs
            if detector.split(":")[0] in BETTER_ON_FEATURES:
                methods[name] = aurocs
                methods[detector] = aurocs | detectors.get(f"{detector} on features", {})
    methods[PLAIN_ENSEMBLE] = _select_best(plain)
    methods[BEST_DETECTOR] = _select_best(detectors.values())
    return {method: aurocs for method, aurocs in methods.items() if aurocs}


def _format_detection_tables(methods: dict[str, Aurocs]) -> Iterator[str]:
    pairs = list(max(methods.values(), key=len))
    complete = {name: aurocs for name, aurocs in methods.items() if len(aurocs) == len(pairs)}
    groups = {"all": pairs, "held out": [pair for pair in pairs if pair[0] in HELD_OUT]}
    groups = {f"{name}, {len(group)} pairs": group for name, group in groups.items() if group}
    errors = {
        name: [compute_detection_error(aurocs[pair] for pair in group) for group in groups.values()]
        for name, aurocs in complete.items()
    }
    ranked = sorted(errors, key=errors.__getitem__)
    yield "### Detection error\n"
    rows = [[name, *(f"{error:.2%}" for error in errors[name])] for name in ranked]
    yield format_table(["method", *groups], rows)
    yield "### AUROC\n"
    rows = [
        [" / ".join(pair), *(_format_mean_and_std(complete[name][pair]) for name in ranked)]
        for pair in pairs
    ]
    yield format_table(["pair", *ranked], rows)


def _format_mean_and_std(values: np.ndarray | Sequence[float]) -> str:
    return f"{np.mean(values):.3f} ± {np.std(values):.3f}"


def _format_task_table(runs: Runs, columns: Sequence[tuple[str, str]]) -> str:
    """Formats each `(method, metric)` column's mean over the seeds, by task and over all tasks."""
    methods = [method for method, _ in columns]
    tasks = [task for task in runs[methods[0]] if all(task in runs[method] for method in methods)]
    means = np.array(
        [
            [np.mean([seed[metric] for seed in runs[method][task]]) for method, metric in columns]
            for task in tasks
        ]
    )
    rows = zip([*tasks, "mean"], [*means, means.mean(axis=0)], strict=True)
    header = ["task", *(f"{method}: {metric}" for method, metric in columns)]
    return format_table(header, ([task, *(f"{x:.4f}" for x in row)] for task, row in rows))


def _format_rejection_rates(runs: Runs, flags: Sequence[str]) -> Iterator[list[str]]:
    for task, seeds in runs[flags[0]].items():
        for name in seeds[0]["rates"]:
            rates = ([seed["rates"][name] for seed in runs[flag][task]] for flag in flags)
            yield [f"{task} / {name}", *map(_format_mean_and_std, rates)]


def format_tables(runs: Runs) -> Iterator[str]:
    if aurocs := collect_aurocs(runs):
        yield from _format_detection_tables(aurocs)
    for flags in (["abstain", "unfamiliar"], ["unfamiliar, calibrated"]):
        if flags[0] in runs:
            yield "### Rejection rate\n"
            yield format_table(["rows", *flags], _format_rejection_rates(runs, flags))
    available = {method: next(iter(tasks.values()))[0] for method, tasks in runs.items()}
    sections = {
        "Accuracy": ["accuracy"],
        "Log loss": ["log_loss"],
        "Calibration error": ["ece"],
        "Fraction of rows accepted under `max_error`": ["accepted"],
        "Fraction of rows accepted and misclassified": ["wrong"],
        "Confidence bins whose accuracy is within the bounds": ["hold", "groups"],
        "Error ranking: AURC": ["top probability", "top lower bound", "total_uncertainty"],
    }
    for title, metrics in sections.items():
        columns = [
            (method, metric)
            for method in sorted(available)
            for metric in metrics
            if metric in available[method]
        ]
        if columns:
            yield f"### {title}\n"
            yield _format_task_table(runs, columns)
