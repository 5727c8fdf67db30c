"""Compares a multi-label credal ensemble with a plain ensemble of sigmoid networks.

Both train without the rows that have one of a few left-out labels, which are then the unknown rows.
`--data` must hold each task's `<name>.npz`, with multi-hot `y_train` and `y_test`.
"""

import argparse
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

import keras
import numpy as np
from scipy.special import expit
from scipy.stats import gmean
from sklearn.metrics import average_precision_score, f1_score

import keras_credal as kc
from benchmarks.datasets import Arrays
from benchmarks.quality.sources import Sources
from benchmarks.quality.splits import Split
from benchmarks.quality.tasks import build_mlp
from benchmarks.tables import format_table

NUM_MEMBERS = 5
BATCH_SIZE = 64
LEARNING_RATE = 3e-3
RECALL = 0.9
SPLIT_COUNT = 10
EPOCHS = {"nlupp_banking": 22, "emotions": 6, "yeast": 2, "bibtex": 3}
"""The minimum of a plain network's validation loss."""

_LEFT_OUT_FRACTION = 0.1


def load_split(name: str, sources: Sources, validation: bool) -> Split:
    data = sources.load_dataset(name)
    prefix = "minilm" if "minilm_train" in data else "x"
    x, x_test = (np.float32(data[f"{prefix}_{part}"]) for part in ("train", "test"))
    y, y_test = data["y_train"], data["y_test"]
    if validation:
        order = np.random.default_rng(0).permutation(len(x))
        (x, x_test), (y, y_test) = (np.split(a[order], [len(x) * 3 // 4]) for a in (x, y))
    if name in ("emotions", "yeast"):
        x, x_test = ((a - x.mean(axis=0)) / x.std(axis=0) for a in (x, x_test))
    # Random labels are left out until they would take over a tenth of the rows, but at least one.
    order = np.random.default_rng(int(validation)).permutation(y.shape[1])
    order = order[y[:, order].mean(axis=0) < 0.3]
    fractions = np.maximum.accumulate(y[:, order], axis=1).mean(axis=0)
    left_out = order[: max(np.sum(fractions <= _LEFT_OUT_FRACTION), 1)]
    is_known, is_known_test = (~a[:, left_out].any(axis=1) for a in (y, y_test))
    y, y_test = (np.delete(a, left_out, axis=1) for a in (y, y_test))
    unknown = {"left-out labels": x_test[~is_known_test]}
    if prefix == "minilm":
        clinc = sources.load_dataset("clinc150")["x_oos_test"]
        sentences = {"x": clinc[:500] if validation else clinc[500:]}
        key = f"out_of_scope_{validation}"
        unknown["out-of-domain"] = sources.run_peer_cached(key, "encode", sentences, "minilm")["x"]
    test = np.random.default_rng(0).permutation(np.flatnonzero(is_known_test))
    return Split(x[is_known], y[is_known], x_test[test], y_test[test], unknown)


def train_plain(split: Split, epochs: int) -> np.ndarray:
    """Returns `(members, queries, labels)` logits. Each bias starts at its label's log-odds."""
    rates = (split.y.sum(axis=0) + 0.5) / (len(split.y) + 1)
    inputs = keras.Input(split.x.shape[1:])
    heads = [keras.layers.Dense(len(rates)) for _ in range(NUM_MEMBERS)]
    model = keras.Model(inputs, [head(build_mlp(inputs.shape[1], 256)(inputs)) for head in heads])
    for head in heads:
        head.bias.assign(np.log(rates / (1 - rates)))
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(LEARNING_RATE), [loss] * NUM_MEMBERS)
    model.fit(split.x, [split.y] * NUM_MEMBERS, BATCH_SIZE, epochs, verbose=0)
    return np.float64(model(split.get_queries()))


def train_credal(split: Split, epochs: int) -> kc.CredalEnsemble:
    backbone = partial(build_mlp, split.x.shape[1], 256)
    model = kc.CredalEnsemble.from_backbone(backbone, split.y.shape[1], multi_label=True)
    model.compile(keras.optimizers.Adam(LEARNING_RATE))
    model.fit(split.x, split.y, BATCH_SIZE, epochs, verbose=0)
    return model


def score_probabilities(probabilities: np.ndarray, y: np.ndarray) -> dict[str, float]:
    occurs = y.any(axis=0)
    return {
        "micro F1": f1_score(y, probabilities > 0.5, average="micro"),
        "macro F1": f1_score(y[:, occurs], probabilities[:, occurs] > 0.5, average="macro"),
        "mean average precision": average_precision_score(y[:, occurs], probabilities[:, occurs]),
    }


def compute_band_error(probabilities: np.ndarray, y: np.ndarray, decided_count: int) -> float:
    """Returns the error among the labels whose probabilities are furthest from 0.5."""
    order = np.argsort(-np.abs(probabilities - 0.5), axis=None)[:decided_count]
    return float(((probabilities > 0.5) != y).ravel()[order].mean())


def score_sets(sets: np.ndarray, y: np.ndarray) -> dict[str, float]:
    has_labels = y.any(axis=1)
    recalls = (sets * y)[has_labels].sum(axis=1) / y[has_labels].sum(axis=1)
    return {"set size": sets.sum(axis=1).mean(), "recall": recalls.mean()}


def score_splits(
    model: kc.CredalModel, plain_probabilities: np.ndarray, split: Split, sources: Sources
) -> tuple[list[dict[str, float]], list[dict[str, float]]]:
    """Calibrates both methods on random halves of the test rows, and scores the other halves."""
    x, y = split.x_test, split.y_test
    ours, arrays, test_rows = [], {}, []
    for index in range(SPLIT_COUNT):
        rows, test = np.array_split(np.random.default_rng(index).permutation(len(y)), 2)
        model.calibrate(x[rows], y[rows], coverage=RECALL, verbose=0)
        ours.append(score_sets(model.predict(x[test], verbose=0)["conformal_set"], y[test]))
        rows = rows[y[rows].any(axis=1)]
        job = {
            "calibration": plain_probabilities[rows],
            "y": y[rows],
            "test": plain_probabilities[test],
        }
        arrays |= {f"{index}/{key}": values for key, values in job.items()}
        test_rows.append(test)
    sets = sources.run_peer("recall_control", arrays, str(RECALL))
    return ours, [score_sets(sets[str(index)], y[rows]) for index, rows in enumerate(test_rows)]


def run_task(split: Split, epochs: int, sources: Sources) -> dict[str, dict[str, float]]:
    y = split.y_test
    logits, model = train_plain(split, epochs), train_credal(split, epochs)
    plain_probabilities = expit(logits).mean(axis=0)[: len(y)]
    outputs: Arrays = model.predict(split.get_queries(), verbose=0)
    probabilities = outputs["probabilities"][: len(y)]
    ours, plain = (score_probabilities(x, y) for x in (probabilities, plain_probabilities))

    is_decided = ~outputs["undecided"][: len(y)]
    ours["decided"] = plain["decided"] = is_decided.mean()
    ours["error if decided"] = (outputs["prediction"][: len(y)] != y)[is_decided].mean()
    plain["error if decided"] = compute_band_error(plain_probabilities, y, is_decided.sum())
    for results, values in [(ours, probabilities), (plain, plain_probabilities)]:
        results["error in a band"] = compute_band_error(values, y, is_decided.sum())

    plain_scores = -logits.mean(axis=0).max(axis=1), -np.logaddexp(0, logits).sum(2).mean(0)
    for name, auroc in split.compute_aurocs(outputs["ood_score"]).items():
        ours[f"AUROC, {name}"] = auroc
        plain[f"AUROC, {name}"] = max(split.compute_aurocs(x)[name] for x in plain_scores)

    for results, scores in zip(
        (ours, plain), score_splits(model, plain_probabilities, split, sources), strict=True
    ):
        results |= {key: np.mean([x[key] for x in scores]) for key in scores[0]}
    return {"ours": ours, "plain": plain}


def run_benchmark() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, help="interpreter with MAPIE and transformers")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--results", type=Path, default=Path("benchmarks/results"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--tasks", nargs="+", choices=EPOCHS, default=list(EPOCHS))
    parser.add_argument("--validation", action="store_true", help="use no test data")
    args = parser.parse_args()
    sources = Sources(args.data, args.results / "features", args.peer)
    rows, errors = [], []
    for name in args.tasks:
        split, values = load_split(name, sources, args.validation), defaultdict(list)
        for seed in args.seeds:
            keras.backend.clear_session()
            keras.utils.set_random_seed(seed)
            results = run_task(split, EPOCHS[name], sources)
            for metric in results["ours"]:
                values[metric].append([results[method][metric] for method in ("ours", "plain")])
        for metric, seeds in values.items():
            means = np.mean(seeds, axis=0)
            rows.append([name, metric, *(f"{x:.4f}" for x in means)])
            errors += [np.maximum(1 - means, 0.01)] if metric.startswith("AUROC") else []
            print(*rows[-1], file=sys.stderr, flush=True)
    rows.append(["all", "detection error", *(f"{x:.4f}" for x in gmean(errors))])
    print(format_table(["Task", "Metric", "Ours", "Plain ensemble"], rows))


if __name__ == "__main__":
    run_benchmark()
