"""Runs the CIFAR-10 benchmark. Each completed step is saved, so a second invocation resumes."""

import argparse
import json
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import keras
import numpy as np

from benchmarks.cifar import evaluation, training
from benchmarks.cifar.recipe import RECIPES, AugmentedImages, Recipe
from benchmarks.quality.baselines import Results
from benchmarks.quality.sources import Sources
from benchmarks.quality.splits import Split
from benchmarks.tables import format_table

UNKNOWN_ROWS = 1500
METRICS = ("accuracy", "log_loss", "ece", "auroc")


def load_or_train(name: str, recipe: Recipe, split: Split, seed: int, prefix: Path) -> keras.Model:
    keras.backend.clear_session()
    keras.config.set_dtype_policy(recipe.dtype_policy)
    keras.utils.set_random_seed(seed)
    model = training.build_ensemble(name, recipe)
    batches = AugmentedImages(split.x, split.y, seed)
    if (path := prefix.with_suffix(".time")).exists():
        training.load_weights(training.get_members(model), prefix)
        return model if name == "plain" else model.adapt(batches, verbose=0)
    start = time.perf_counter()
    training.train_ensemble(model, batches, recipe.epochs)
    seconds = time.perf_counter() - start
    training.save_weights(training.get_members(model), prefix)
    _write_json(path, seconds)
    return model


def format_results(runs: Iterable[Results]) -> str:
    """Formats each metric's mean and standard deviation over the seeds."""
    values = defaultdict(list)
    for results in runs:
        for label, metrics in results.items():
            values[label].append([metrics[name] for name in (*METRICS, "seconds")])
    rows = [
        [label, str(len(seeds)), *(f"{x.mean():.3f} ± {x.std():.3f}" for x in np.transpose(seeds))]
        for label, seeds in values.items()
    ]
    return format_table(["method", "seeds", *METRICS, "training seconds"], rows)


def _write_json(path: Path, content: object) -> None:
    temporary_path = path.with_suffix(".tmp")
    temporary_path.write_text(json.dumps(content))
    temporary_path.replace(path)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", choices=RECIPES, default="small")
    parser.add_argument("--members", type=int, help="default: the recipe's")
    parser.add_argument("--epochs", type=int, help="default: the recipe's")
    parser.add_argument("--peer", help="interpreter with pytorch-ood; default: skip its detectors")
    parser.add_argument(
        "--data", type=Path, help="directory of <name>.npz files; default: download"
    )
    parser.add_argument("--results", type=Path, default=Path("benchmarks/results/cifar"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    names = list(training.ENSEMBLES)
    parser.add_argument("--ensembles", nargs="+", choices=names, default=names)
    parser.add_argument("--train-rows", type=int, help="for a trial run; default: all")
    parser.add_argument("--test-rows", type=int, default=3000, help="CIFAR-10 test images to use")
    args = parser.parse_args()
    if args.data and not args.data.is_dir():
        parser.error(f"--data must be an existing directory. Received: {args.data}")
    return args


def run_benchmark() -> None:
    args = _parse_arguments()
    recipe = RECIPES[args.network]
    recipe = recipe._replace(
        num_members=args.members or recipe.num_members, epochs=args.epochs or recipe.epochs
    )
    directory = args.results / f"{args.network}-{recipe.num_members}-{recipe.epochs}"
    directory = directory / f"{args.train_rows}-rows" if args.train_rows else directory
    directory.mkdir(parents=True, exist_ok=True)
    sources = Sources(args.data, directory, args.peer)
    data = sources.load_dataset("cifar10_full")
    split = Split.from_dataset(data, args.train_rows or len(data["y_train"]), args.test_rows)
    split = split.with_unknown(cifar100=sources.load_dataset("cifar100")["x_test"][:UNKNOWN_ROWS])
    runs = []
    for seed in args.seeds:
        for name in args.ensembles:
            prefix = directory / f"{name}-{seed}"
            if not (path := Path(f"{prefix}-test-{args.test_rows}.json")).exists():
                model = load_or_train(name, recipe, split, seed, prefix)
                if name == "plain":
                    members = training.get_members(model)
                    results = evaluation.evaluate_baselines(members, split, sources)
                    results |= evaluation.evaluate_converted_classifier(members[0], split, seed)
                else:
                    results = evaluation.evaluate_ensemble(name, model, split)
                seconds = {"seconds": json.loads(prefix.with_suffix(".time").read_text())}
                _write_json(path, {label: x | seconds for label, x in results.items()})
            runs.append(json.loads(path.read_text()))
    print(format_results(runs))


if __name__ == "__main__":
    run_benchmark()
