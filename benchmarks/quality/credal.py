"""Credal models, with default settings and the baselines' backbone, data, optimiser and epochs."""

from pathlib import Path

import keras
import numpy as np
from scipy.special import softmax
from scipy.stats import entropy

import keras_credal as kc
from benchmarks.datasets import Arrays
from benchmarks.quality import decisions
from benchmarks.quality.baselines import (
    NUM_MEMBERS,
    Metrics,
    Results,
    compute_classification_metrics,
)
from benchmarks.quality.tasks import BATCH_SIZE, Task


def evaluate_ensemble(task: Task, prefix: Path) -> Results:
    """Trains an ensemble with a default `fit`, and saves it for later methods."""
    split = task.split
    model = kc.CredalEnsemble.from_backbone(
        task.build_backbone, task.num_classes, num_members=NUM_MEMBERS
    )
    model.compile("adam")
    model.fit(split.x, split.y, BATCH_SIZE, task.epochs, verbose=0)
    model.save(_get_ensemble_path(prefix))
    outputs = model.predict(split.get_queries(), verbose=0)
    return {
        "five members": _compute_metrics(outputs, task),
        "epistemic uncertainty": {"auroc": split.compute_aurocs(outputs["epistemic_uncertainty"])},
        "one CreNet": _evaluate_model(model.members[0], task),
        "error ranking": decisions.compute_aurcs(outputs, split.y_test),
        "abstain": {"rates": split.compute_means(outputs["abstain"])},
        "unfamiliar": {"rates": split.compute_means(outputs["unfamiliar"])},
    }


def evaluate_head_ablation(task: Task, prefix: Path) -> Results:
    """Ablates the OOD detector: the trained members in a model with `distance_aware=False`.

    The detector does not affect training, so the members are copied instead of retrained.
    """
    trained = kc.load_model(_get_ensemble_path(prefix))
    ablated = kc.CredalEnsemble.from_backbone(
        task.build_backbone, task.num_classes, num_members=NUM_MEMBERS, distance_aware=False
    )
    for source, target in zip(trained.members, ablated.members, strict=True):
        target.backbone.set_weights(source.backbone.get_weights())
        target.head.set_weights(source.head.get_weights())
    ablated.adapt(task.split.x, task.split.y, verbose=0)
    return {"head alone": _evaluate_model(ablated, task)}


def evaluate_calibrated_ensemble(task: Task, prefix: Path) -> Results:
    return decisions.evaluate_calibration(kc.load_model(_get_ensemble_path(prefix)), task.split)


def evaluate_student(task: Task, prefix: Path) -> Results:
    teacher = kc.load_model(_get_ensemble_path(prefix))
    backbone = task.build_backbone()
    student = kc.distill(
        teacher, backbone, task.split.x, epochs=task.epochs, batch_size=BATCH_SIZE, verbose=0
    )
    return {"student": _evaluate_model(student, task)}


def evaluate_converted_classifier(task: Task, prefix: Path) -> Results:
    classifier = keras.saving.load_model(prefix.with_suffix(".keras"))
    model = kc.from_classifier(classifier, task.split.x, task.split.y, verbose=0)
    return {"from_classifier": _evaluate_model(model, task)}


def evaluate_classifier_entropy(task: Task, prefix: Path) -> Results:
    """The baseline that a converted classifier must not fall behind, beside its energy."""
    logits = keras.saving.load_model(prefix.with_suffix(".keras"))(task.split.get_queries())
    scores = entropy(softmax(np.float64(logits), axis=-1), axis=-1)
    return {"the classifier's entropy": {"auroc": task.split.compute_aurocs(scores)}}


def _get_ensemble_path(prefix: Path) -> Path:
    return Path(f"{prefix}-credal.keras")


def _evaluate_model(model: keras.Model, task: Task) -> Metrics:
    return _compute_metrics(model.predict(task.split.get_queries(), verbose=0), task)


def _compute_metrics(outputs: Arrays, task: Task) -> Metrics:
    split = task.split
    test_probabilities = outputs["probabilities"][: len(split.y_test)]
    aurocs = split.compute_aurocs(outputs["ood_score"])
    return {"auroc": aurocs} | compute_classification_metrics(test_probabilities, split.y_test)
