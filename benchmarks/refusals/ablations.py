"""Neutralises each constant that controls which rows the OOD detector flags, and runs its tests.

The tests state the limits on false refusals, missed corruptions and leaks. A constant is needed
only if one of them fails without it. `benchmarks.quality.ablations` covers the ranking.
"""

import argparse
import contextlib
import io
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import pytest

from benchmarks.tables import format_table

# For each file in `tests/ood`, the constants that it tests, with values that disable them.
NEUTRAL_VALUES = {
    "augmentation": {
        "_augmentation._BOUNDED_SCORE": 3.0,
        "_augmentation._NOISE_SCORE": 1e-3,
        "_augmentation._SATURATION": 1.0,
        "_augmentation._NOISE_SLOPE": 1.0,
        "_augmentation._SIZE_DIVISOR": 1.0,
    },
    "records": {
        "_blocks._MAX_EDGE_RATIO": 1e9,
        "_blocks._MIN_BLOCK_COUNT": 1,
        "_records._GAP_RATIO": 1.0,
        "_records._MIN_RECORD_COUNT": 1,
        "_records._MIN_MODE_SIZE": 10**9,
        "_fitting._MIN_DISTINCT_FRACTION": 0.0,
    },
    "minorities": {
        "_distance._RARE_VALUE_OVERLAP": 0.01,
        "_distance._COARSE_GROUP_SIZE": 5,
        "_minorities._MAX_UNSEEN_FRACTION": 1.0,
        "_prototypes._TAIL_FACTOR": 1.0,
        "_sensitivity._UNUSUAL_DEVIATION": 1e9,
    },
    "fine_tuning": {
        "_added_prototypes._MAX_ADDED_FRACTION": 0.5,
        "_coverage._MIN_OCCUPANCY": 0.0,
        "_coverage._MAX_VACANCY": 1.0,
        "_coverage._SIGNIFICANCE": 0.5,
    },
    "corrupted_inputs": {
        "_columns._SPARSE_BELOW": 0,
        "_range_check.HEADROOM": 1.0,
        "_range_check._MAX_HEADROOM": 2.5,
        "_range_check._SMALL_SAMPLE_SIZE": 0,
        "_range_check._SIZE_DIVISOR": 1.0,
        "_range_check._PADDED_LEVEL_FACTOR": 1.0,
    },
    "filter_responses": {"_filter_responses._NOISE_FLOOR": 0.0},
    "scores": {"_fusion._MIN_STEP": 1e-9},
}


class FailureRecorder:
    """A pytest plugin."""

    def __init__(self) -> None:
        self.names: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self.names.append(report.nodeid)


def find_first_failure(path: str, values: dict[str, float]) -> str | None:
    recorder = FailureRecorder()
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        for constant, value in values.items():
            stack.enter_context(patch(f"keras_credal._ood.{constant}", value))
        pytest.main([path, "-x", "-m", ""], [recorder])
    return next(iter(recorder.names), None)


def run_benchmark() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--constants", nargs="+", help="default: all")
    args = parser.parse_args()
    rows = []
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for name, values in NEUTRAL_VALUES.items():
            path = f"tests/ood/test_{name}.py"
            constants = [x for x in values if x in (args.constants or values)]
            if constants and (failure := pool.submit(find_first_failure, path, {}).result()):
                sys.exit(f"{failure} fails with the constants unchanged.")
            for constant in constants:
                failure = pool.submit(
                    find_first_failure, path, {constant: values[constant]}
                ).result()
                rows.append([constant, failure or "none"])
                print(*rows[-1], file=sys.stderr, flush=True)
    print(format_table(["Constant", "First failing test"], rows))


if __name__ == "__main__":
    run_benchmark()
