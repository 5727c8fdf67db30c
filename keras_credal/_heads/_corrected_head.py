"""The non-trainable head that replaces a trained one in the outputs."""

import numpy as np
from keras import ops, tree

from keras_credal._backend import to_numpy
from keras_credal._heads._correction import MAX_RANK
from keras_credal.layers import IntervalDense
from keras_credal.layers._interval_dense import fold_normalization
from keras_credal.layers._intervals import StateLayer
from keras_credal.layers._logit_maps import LogitMaps


class CorrectedHead(StateLayer):
    """Holds `LogitMaps`. If the trained half-widths have a low rank, so have these."""

    def __init__(self, trained: IntervalDense, name: str) -> None:
        super().__init__(name=name)
        width, units = trained.kernel.shape[0], trained.units
        self.rank = trained.width_rank and max(trained.width_rank, MAX_RANK)
        shapes = [(width, units), (units,), (self.rank or width, units), (units,)]
        shapes += [(width, self.rank)] if self.rank else []
        for field, shape in zip(LogitMaps._fields, shapes, strict=False):
            self.add_state(field, shape)

    def get_maps(self) -> LogitMaps:
        return LogitMaps(*map(ops.convert_to_tensor, self.weights))

    def assign_maps(self, maps: LogitMaps) -> None:
        """Takes arrays. Their `width_basis` is padded, or multiplied into the kernel."""
        basis, kernel = maps.width_basis, maps.width_kernel
        if basis is not None and self.rank:
            padding = self.rank - len(kernel)
            basis = np.pad(basis, [(0, 0), (0, padding)])
            kernel = np.pad(kernel, [(0, padding), (0, 0)])
        elif basis is not None:
            basis, kernel = None, basis @ kernel
        maps = maps._replace(width_basis=basis, width_kernel=kernel)
        self.set_weights([x for x in maps if x is not None])


def read_maps(head: IntervalDense | CorrectedHead) -> LogitMaps:
    """Returns arrays."""
    maps = head.get_maps() if isinstance(head, CorrectedHead) else fold_normalization(head)
    return tree.map_structure(to_numpy, maps, none_is_leaf=False)
