"""MinHash signatures of sequences, which are partly equal for windows that overlap.

References:
    Broder, "On the Resemblance and Containment of Documents", 1997.
"""

import numpy as np
from keras import tree

from keras_credal._backend import Tree

_SHINGLE_SIZE = 16
"""The minimum number of consecutive values that are hashed together."""

_SIGNATURE_SIZE = 8
"""Windows that overlap by half share none of this many hashes about once in 250 pairs."""

_MAX_VALUES = 2**14
"""Longer sequences are not hashed, which bounds the cost."""


def hash_shingles(x: Tree) -> np.ndarray:
    """Returns the lowest hashes of each example's runs of steps. 0 stands for no hash.

    Only the first float input of shape `(batch, steps, channels)` is read. A run counts only if
    most of its values differ from the previous step's, so that padding links no windows.
    """
    arrays = tree.flatten(x)
    signatures = np.zeros((len(arrays[0]), _SIGNATURE_SIZE), "uint64")
    for array in arrays:
        if array.ndim != 3 or array.dtype.kind != "f" or not 0 < array[0].size <= _MAX_VALUES:
            continue
        _, step_count, channel_count = array.shape
        length = max(-(-_SHINGLE_SIZE // channel_count), 2)
        if (run_count := step_count - length) < 1:
            continue
        factors = np.random.default_rng(0).integers(2**64, size=channel_count + 1, dtype="uint64")
        bits = np.asarray(array, "float32").view("uint32")
        steps = bits.astype("uint64") @ (factors[1:] | 1)
        steps ^= steps >> 29
        is_changed = (bits[:, 1:] != bits[:, :-1]).mean(axis=2)
        hashes, changes = np.zeros_like(steps[:, :run_count]), np.zeros((len(array), run_count))
        for shift in range(length):
            hashes = (hashes + steps[:, 1 + shift :][:, :run_count]) * (factors[0] | 1)
            changes += is_changed[:, shift : shift + run_count]
        unused = np.iinfo("uint64").max
        lowest = np.sort(np.where(changes > length / 2, hashes, unused))[:, :_SIGNATURE_SIZE]
        signatures[:, : lowest.shape[1]] = np.where(lowest == unused, 0, lowest)
        break
    return signatures
