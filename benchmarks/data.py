"""The arrays that the contenders work on. They are seeded, so all get the same."""

from math import prod
from typing import Any

import numpy as np

from benchmarks.networks import Embedding, planar
from benchmarks.workloads import Workload

Data = tuple[np.ndarray, np.ndarray]

# Labelling in pieces keeps temporaries out of the measurements of peak memory.
LABELLED_AT_ONCE = 1024


def gaussian(*shape: int, dtype: str) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, dtype=dtype)


def synthetic(workload: Workload) -> Data:
    """Gaussian inputs, or uniform indices for an Embedding, labelled by a random linear teacher."""
    random = np.random.default_rng(1)
    x = features = gaussian(workload.rows, *workload.sample, dtype=workload.dtype)
    if isinstance(first := workload.layers[0], Embedding):
        x = random.integers(first.count, size=x.shape)
        features = random.standard_normal(first.count)[x]
    teacher = random.standard_normal((prod(workload.sample), workload.layers[-1].outputs), "f")
    y = np.empty(workload.rows, np.int64)
    for start in range(0, workload.rows, LABELLED_AT_ONCE):
        rows = slice(start, start + LABELLED_AT_ONCE)
        y[rows] = (features[rows].reshape(-1, len(teacher)) @ teacher).argmax(axis=1)
    return x, y


def as_images(x: np.ndarray) -> np.ndarray:
    """Signals with a height of one; tables and images as they are."""
    return x.reshape(*x.shape[:2], *planar(x.shape[2:])) if x.ndim > 2 else x


def digits(dtype: str) -> Data:
    """scikit-learn's 1,797 handwritten digits, scaled to [0, 1]."""
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    return (x / 16).astype(dtype), y


def _labelled(x: Any) -> Data:
    return x, (x @ gaussian(x.shape[1], 5, dtype="float64")).argmax(axis=1)


def _sparse(rows: int, columns: int, entries: int, dtype: str) -> Data:
    from scipy import sparse

    random = np.random.default_rng(2)
    return _labelled(
        sparse.random_array(
            (rows, columns), density=entries / columns, rng=random, dtype=dtype
        ).tocsr()
    )


def categories(dtype: str) -> Data:
    """Sparse, as a table is after one-hot encoding: 12 entries in 500 columns."""
    return _sparse(20_000, 500, 12, dtype)


def words(dtype: str) -> Data:
    """Sparse, as texts are: 60 entries in 20,000 columns."""
    return _sparse(4000, 20_000, 60, dtype)


def spectra(dtype: str) -> Data:
    """Dense, with 200 rows of 10,000 columns."""
    return _labelled(np.random.default_rng(2).standard_normal((200, 10_000), dtype))


def randhie(dtype: str) -> Data:
    """Visits to a doctor in the RAND Health Insurance Experiment: 20,190 rows, standardized."""
    from statsmodels.datasets import randhie as dataset

    table = dataset.load_pandas().data
    table = ((table - table.mean()) / table.std()).astype(dtype)
    return np.ascontiguousarray(table.drop(columns="mdvis")), table["mdvis"].to_numpy()
