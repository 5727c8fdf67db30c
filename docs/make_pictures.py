"""Plots the manual's figures, for a known curve and for the digits. `make docs` runs it."""

from pathlib import Path

import keras
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_credal as kc

OUTPUT_DIRECTORY = Path(__file__).with_name("pictures")
images, digits = load_digits(return_X_y=True)


def build_backbone():
    return keras.Sequential([keras.Input((64,)), keras.layers.Dense(128, "relu")])


def run_experiment(classes):
    """Trains on `classes`. Returns test outputs, test labels and the outputs for other digits."""
    keras.utils.set_random_seed(0)
    is_known = np.isin(digits, classes)
    labels = np.searchsorted(classes, digits[is_known])
    x, x_test, y, y_test = train_test_split(
        images[is_known] / 16, labels, test_size=0.4, random_state=0
    )
    model = kc.CredalEnsemble.from_backbone(build_backbone, len(classes))
    model.compile("adam")
    model.fit(x, y, epochs=15, verbose=0)
    unknown_outputs = model.predict(images[~is_known] / 16, verbose=0)
    return model.predict(x_test, verbose=0), y_test, unknown_outputs


def find_quantile_row(outputs, quantile):
    order = np.argsort(outputs["epistemic_uncertainty"])
    return order[int(quantile * (len(order) - 1))]


def create_axes():
    return plt.subplots(1, 3, figsize=(10, 3), layout="constrained")[1]


def compute_true_probability(x):
    return 0.5 + 0.4 * np.sin(2 * x[:, 0])


def build_curve_backbone():
    hidden = [keras.layers.Dense(32, "tanh") for _ in range(2)]
    return keras.Sequential([keras.Input((1,)), *hidden])


def plot_interval(row_count, ax):
    keras.utils.set_random_seed(0)
    x = np.random.uniform(-2, 2, (row_count, 1))
    y = np.random.binomial(1, compute_true_probability(x))
    model = kc.CredalEnsemble.from_backbone(build_curve_backbone, 2)
    model.compile(keras.optimizers.Adam(0.01))
    model.fit(x, y, batch_size=row_count // 10, epochs=60, verbose=0)  # Equal steps at each size.
    grid = np.linspace(-2, 2, 200)[:, None]
    outputs = model.predict(grid, verbose=0)
    bounds = outputs["lower"][:, 1], outputs["upper"][:, 1]
    ax.fill_between(grid[:, 0], *bounds, color="#9ecae1", label="lower to upper")
    ax.plot(grid, compute_true_probability(grid), "k", lw=1, label="true probability")
    ax.set(title=f"{row_count:,} training rows", xlabel="input", ylim=(0, 1))


axes = create_axes()
for row_count, ax in zip((100, 1000, 10_000), axes, strict=True):
    plot_interval(row_count, ax)
axes[0].set_ylabel("probability of class 1")
axes[2].legend(frameon=False, loc="lower right")
plt.savefig(OUTPUT_DIRECTORY / "narrowing.png", dpi=110)


known, y, unknown = run_experiment(range(7))
left, middle, right = create_axes()
kc.plots.intervals(known, find_quantile_row(known, 0.5), ax=left).set_title("Known digit")
kc.plots.intervals(unknown, find_quantile_row(unknown, 0.7), ax=middle).set_title("Unseen digit")
kc.plots.uncertainty_histogram(known, {"7, 8, 9": unknown}, score="ood_score", ax=right)
right.set_title("All test digits")
plt.savefig(OUTPUT_DIRECTORY / "overview.png", dpi=110)

known, y, unknown = run_experiment([3, 5, 8])
left, middle, right = create_axes()
hard_row = find_quantile_row(known, 0.97)
kc.plots.simplex(known, hard_row, class_names="358", label="hard, known", ax=left)
kc.plots.simplex(unknown, find_quantile_row(unknown, 0.65), label="unknown", ax=left)
kc.plots.reliability(known, y, bins=10, ax=middle)
kc.plots.risk_coverage(known, y, ax=right)
plt.savefig(OUTPUT_DIRECTORY / "evaluation.png", dpi=110)
