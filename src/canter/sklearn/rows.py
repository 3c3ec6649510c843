"""Checked rows on their way to a network."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.model_selection import train_test_split

from canter.arrays import with_whole_rows
from canter.memory import Array
from canter.network import Network


def outputs(network: Network, X: Any) -> Array:
    """The network's outputs, with the rows first whatever its layout."""
    last = network.layout == "WHCB"
    result: Array = np.moveaxis(network(_rows_last(X)), -1, 0) if last else network(X)
    return result


def _rows_last(X: Any) -> Any:
    return X.T if sparse.issparse(X) else np.moveaxis(X, 0, -1)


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
        x, y = self.X, self.y
        if network.layout == "WHCB":
            x, y = _rows_last(x), y.T
        return (x, y) if self.weights is None else (x, y, self.weights)

    def arguments(self, network: Network, size: int | None, shuffle: bool) -> dict[str, Any]:
        """For `Network.fit`, to train on these rows in batches of `size`."""
        rows = replace(self, X=with_whole_rows(self.X)) if shuffle else self
        arrays = dict(zip(["x", "y", "sample_weight"], rows.batch(network)))
        return arrays | {"batch_size": size, "shuffle": shuffle}
