"""Checked rows on their way to a network. Sparse ones are made dense a few at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.model_selection import train_test_split

from canter.arrays import with_whole_rows
from canter.memory import Array
from canter.network import Network
from canter.runtime.native import runtime

_BLOCK_ELEMENTS = 1 << 21
_BLOCK_ROWS = 2000
"""With these, an ordinary table's block stays in the cache."""


def dense(X: Any) -> Any:
    return X.toarray() if sparse.issparse(X) else X


def blocks(X: Any) -> list[slice]:
    """Ranges of rows, each small enough to copy."""
    size = min(max(_BLOCK_ELEMENTS // X.shape[1], 1), _BLOCK_ROWS)
    return [slice(start, start + size) for start in range(0, X.shape[0], size)]


def outputs(network: Network, X: Any) -> Array:
    """The network's outputs, with the rows first whatever its layout."""
    if not isinstance(X, np.ndarray):
        return np.concatenate([outputs(network, X[rows].toarray()) for rows in blocks(X)])
    result: Array = (
        np.moveaxis(network(np.moveaxis(X, 0, -1)), -1, 0)
        if network.layout == "WHCB"
        else network(X)
    )
    return result


@dataclass(frozen=True)
class Rows:
    X: Any
    y: Array
    weights: Array | None

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: slice | Array) -> "Rows":
        return Rows(
            self.X[rows], self.y[rows], None if self.weights is None else self.weights[rows]
        )

    @property
    def weight(self) -> float:
        return len(self) if self.weights is None else float(self.weights.sum())

    def split(self, share: float, strata: Array | None, random: Any) -> tuple["Rows", "Rows"]:
        """Rows to train on, and `share` of them to validate with."""
        kept, held = train_test_split(
            np.arange(len(self)), test_size=share, stratify=strata, random_state=random
        )
        training, validation = self[kept], self[held]
        validation.check_enough_to_validate("Raise validation_fraction, or pass X_val and y_val.")
        return training, validation

    def check_enough_to_validate(self, remedy: str) -> None:
        """One row has no R², so no epoch would count as the best."""
        count = len(self) if self.weights is None else np.count_nonzero(self.weights)
        if count < 2:
            raise ValueError(
                "The validation set is too small: it needs 2 rows with a weight above 0, "
                f"but has {count}. {remedy}"
            )

    def batch(self, network: Network) -> tuple[Array, ...]:
        """`(x, y)` or `(x, y, weights)`, in the network's layout."""
        x, y = dense(self.X), self.y
        if network.layout == "WHCB":
            x, y = np.moveaxis(x, 0, -1), y.T
        return (x, y) if self.weights is None else (x, y, self.weights)

    def arguments(self, network: Network, size: int | None, shuffle: bool) -> dict[str, Any]:
        """For `Network.fit`, to train on these rows in batches of `size`."""
        if sparse.issparse(self.X):
            return {"x": Batches(self, network, size or len(self), shuffle)}
        rows = replace(self, X=with_whole_rows(self.X)) if shuffle else self
        arrays = dict(zip(["x", "y", "sample_weight"], rows.batch(network)))
        return arrays | {"batch_size": size, "shuffle": shuffle}


@dataclass(frozen=True)
class Batches:
    """Dense batches of sparse rows: the very ones that `fit` would take from a dense array."""

    rows: Rows
    network: Network
    size: int
    shuffle: bool

    def __iter__(self) -> Iterator[tuple[Array, ...]]:
        count, standing = len(self.rows), self.network.standing
        order = np.arange(count, dtype=np.int64)
        if self.shuffle and count > self.size:
            order = runtime().shuffled(count, standing.seed, standing.epoch)
        for start in range(0, count, self.size):
            yield self.rows[order[start : start + self.size]].batch(self.network)
