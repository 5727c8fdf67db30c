"""The baselines: a plain deep ensemble, and pytorch-ood's detectors on one plain network."""

from pathlib import Path
from typing import Any

import keras
import numpy as np
from scipy.special import entr, softmax
from sklearn.linear_model import LogisticRegression

from benchmarks.datasets import Arrays
from benchmarks.quality.tasks import BATCH_SIZE, Task

NUM_MEMBERS = 5
MIN_LIKELIHOOD = float(np.finfo("float32").eps)
"""Keeps the log loss finite, with the same limit for float32 and float64 probabilities."""

type Metrics = dict[str, Any]
"""JSON values by metric name: a number, or one number for each unknown set."""
type Results = dict[str, Metrics]
"""The metrics of one run, by method label."""


def compute_classification_metrics(probabilities: np.ndarray, y: np.ndarray) -> Metrics:
    """Returns accuracy, log loss, and the expected calibration error over 15 equal-width bins."""
    is_correct = probabilities.argmax(axis=-1) == y
    confidence = probabilities.max(axis=-1)
    bin_errors = np.bincount(np.minimum(confidence * 15, 14).astype(int), is_correct - confidence)
    likelihoods = np.float64(probabilities[np.arange(len(y)), y])
    return {
        "accuracy": is_correct.mean(),
        "log_loss": -np.log(np.maximum(likelihoods, MIN_LIKELIHOOD)).mean(),
        "ece": np.abs(bin_errors).sum() / len(y),
    }


def evaluate_plain_ensemble(task: Task, prefix: Path) -> Results:
    """Trains the ensemble, and saves one network and the test probabilities for later methods."""
    split = task.split
    members = [
        keras.Sequential([task.build_backbone(), keras.layers.Dense(task.num_classes)])
        for _ in range(NUM_MEMBERS)
    ]
    inputs = keras.Input(split.x.shape[1:])
    # With Adam, minimising the sum of the losses equals training each member separately.
    ensemble = keras.Model(inputs, [member(inputs) for member in members])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    ensemble.compile("adam", [loss] * NUM_MEMBERS, steps_per_execution=100)
    ensemble.fit(split.x, [split.y] * NUM_MEMBERS, BATCH_SIZE, task.epochs, verbose=0)

    member_probabilities = softmax(np.float64(ensemble(split.get_queries())), axis=-1)
    probabilities = member_probabilities.mean(axis=0)
    entropy = entr(probabilities).sum(axis=-1)
    mutual_information = entropy - entr(member_probabilities).sum(axis=-1).mean(axis=0)
    test_probabilities = probabilities[: len(split.y_test)]
    np.save(prefix.with_suffix(".npy"), test_probabilities)
    network = members[0]
    if task.head_weights:
        network = keras.Sequential([keras.Sequential([inputs, keras.layers.Identity()])])
        network.add(keras.layers.Dense(task.num_classes))
        network.set_weights(task.head_weights)
    network.save(prefix.with_suffix(".keras"))
    metrics = compute_classification_metrics(test_probabilities, split.y_test)
    return {
        "plain, entropy": {"auroc": split.compute_aurocs(entropy)} | metrics,
        "plain, mutual information": {"auroc": split.compute_aurocs(mutual_information)},
    }


def make_network_job(task: Task, prefix: Path) -> Arrays:
    """Returns a detector job on the network that `evaluate_plain_ensemble` saved."""
    backbone, head = keras.saving.load_model(prefix.with_suffix(".keras")).layers
    x = np.asarray(backbone(task.split.x))
    queries = np.asarray(backbone(task.split.get_queries()))
    kernel, bias = head.get_weights()
    return {"x": x, "y": task.split.y, "queries": queries, "kernel": kernel, "bias": bias}


def make_input_job(task: Task) -> Arrays:
    """Returns a detector job on tabular inputs, or on pretrained features with a linear probe."""
    x = task.split.x
    job = {"x": x, "y": task.split.y, "queries": task.split.get_queries()}
    if task.input_kind == "table":
        return job
    mean = x.mean(axis=0)
    scale = np.sqrt(x.var(axis=0).sum())
    probe = LogisticRegression(alpha=1 / 30, max_iter=300).fit((x - mean) / scale, task.split.y)
    kernel = probe.coef_.T / scale
    return job | {"kernel": kernel, "bias": probe.intercept_ - mean @ kernel}
