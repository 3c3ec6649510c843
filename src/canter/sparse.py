"""SciPy's sparse matrices, as programs read them."""

import math
import sys
from typing import Any

import numpy as np

from canter.arrays import as_array
from canter.memory import Array, address_of


def is_sparse(data: Any) -> bool:
    scipy = sys.modules.get("scipy.sparse")  # whoever has such a matrix has imported it
    return bool(scipy and scipy.issparse(data))


class SparseRows:
    """A matrix that is stored by rows. Indexing it gives dense ones.

    Kernels get `lines`, which like any array can be read from some row on, or in any order.
    """

    ndim = 2

    def __init__(self, matrix: Any) -> None:
        self._read(matrix := matrix.tocsr())
        if matrix.dtype == bool and not matrix.has_canonical_format:  # True twice is still True
            (matrix := matrix.copy()).sum_duplicates()
            self._read(matrix)

    def _read(self, matrix: Any) -> None:
        self._matrix = matrix
        self.shape: tuple[int, ...] = tuple(map(int, matrix.shape))
        self.values = np.ascontiguousarray(as_array(matrix.data))
        self.columns = np.ascontiguousarray(matrix.indices)
        self.bounds = matrix.indptr.astype(np.int64)
        self.lines = np.empty((len(self), 3), np.int64)
        """For each row: the addresses of its columns and of its values, and their number."""
        for place, array in enumerate((self.columns, self.values)):
            self.lines[:, place] = address_of(array) + self.bounds[:-1] * array.itemsize
        self.lines[:, 2] = self.bounds[1:] - self.bounds[:-1]
        self._check()

    def _check(self) -> None:
        """SciPy takes a matrix's parts on trust."""
        first, stop = self.bounds[0], self.bounds[-1]
        within = 0 <= first <= stop <= min(len(self.columns), len(self.values))
        if not within or self.lines[:, 2].min(initial=0) < 0:
            raise ValueError("x is a damaged sparse matrix: its indptr does not suit its entries.")
        used = self.columns[first:stop]
        if len(used) and not 0 <= used.min() <= used.max() < self.shape[1]:
            raise ValueError("x is a damaged sparse matrix: it has indices outside its shape.")

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Array:
        dense: Array = self._matrix[rows].toarray()
        return dense

    @property
    def entries(self) -> int:
        """About how many a row has: a power of 4, so that few programs serve any matrix."""
        mean = (self.bounds[-1] - self.bounds[0]) / max(len(self), 1)
        return 1 << 2 * round(math.log(max(mean, 4), 4))

    def canonical(self, rows: Array | None) -> tuple[Array, ...]:
        """Arrays that are equal for equal rows, however these are stored."""
        copy = self._matrix.copy() if rows is None else self._matrix[rows]
        copy.sum_duplicates()
        copy.eliminate_zeros()
        return copy.indptr, copy.indices, copy.data

    def entries_in(self, columns: Array) -> tuple[Array, Array, Array]:
        """Their rows, their places among `columns`, and their values."""
        picked = self._matrix[:, columns].tocoo()
        picked.sum_duplicates()
        return picked.row, picked.col, picked.data


Table = Array | SparseRows
