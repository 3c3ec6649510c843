"""The user's tables: scikit-learn's checks, with errors that name the column at fault."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.validation import validate_data

from canter.arrays import column_names
from canter.memory import Array

_FEW_ROWS = 256
_RECIPE = 'in a pipeline: see "Text and missing cells" in canter\'s docs/scikit-learn.md.'


def validated(
    estimator: Any, X: Any, y: Any = "no_validation", *, reset: bool, **options: Any
) -> Any:
    """What scikit-learn's `validate_data` gives, with sparse matrices stored by rows."""
    _check_targets(y)
    X, names = _without_hidden_gaps(X), column_names(X)
    try:
        checked = validate_data(estimator, X, y, reset=reset, accept_sparse="csr", **options)
    except (ValueError, TypeError) as error:
        complaint = next(_complaints(X), None)
        if complaint is None or "feature names" in str(error):  # the wrong columns come first
            raise
        raise ValueError(complaint) from error
    if reset:
        estimator._columns = names
    check_order(names, estimator._columns)
    return checked


def familiar(estimator: Any, X: Any) -> Any:
    """Finite numbers in the fitted columns, or None if `X` needs to be `validated`.

    scikit-learn's checks take many times as long as a few rows do.
    """
    fitted = vars(estimator)
    if "feature_names_in_" in fitted:
        frame = type(X).__name__ == "DataFrame" and hasattr(X, "to_numpy")
        if not (frame and len(X) <= _FEW_ROWS and list(X.columns) == fitted["_columns"]):
            return None
        X = values = X.to_numpy()
    elif type(X) is np.ndarray:
        values = X
    elif sparse.issparse(X) and X.format == "csr":
        values = X.data
    else:
        return None
    fits = X.shape[1:] == (fitted.get("n_features_in_"),) and X.shape[0]
    return X if fits and _is_finite(values) else None


def is_column(y: Any, rows: int) -> bool:
    """Whether `y` is an array with a finite number or a text for each row."""
    plain = type(y) is np.ndarray and y.shape == (rows,)
    return plain and (y.dtype.kind == "U" or _is_finite(y))


def _is_finite(values: Array) -> bool:
    if values.dtype.char in "fd":
        return bool(np.count_nonzero(np.isfinite(values)) == values.size)
    return values.dtype.kind in "biu"


def _check_targets(y: Any) -> None:
    """scikit-learn would read NaT as a number and NaN among text as a class, and trips over NA."""
    if np.ma.isMaskedArray(y) and np.ma.is_masked(y):
        raise ValueError("y has masked values. Drop those rows.")
    cells = np.asarray(y, object if isinstance(y, list | tuple) else None)
    if cells.ndim and cells.dtype.kind in "OMm":
        gaps = (
            np.vectorize(_is_missing, [bool])(cells) if cells.dtype == object else np.isnat(cells)
        )
        for row, *_ in np.argwhere(gaps)[:1]:
            raise ValueError(
                f"y holds {cells[row]} in row {row}. Drop the rows that lack a label or a target."
            )


def _is_missing(cell: Any) -> bool:
    if isinstance(cell, float):
        return math.isnan(cell)
    return cell is None or type(cell).__name__ in ("NAType", "NaTType")


def check_order(names: list[str] | None, first: list[str] | None) -> None:
    """scikit-learn overlooks names that are numbers, and frames that are newer than itself."""
    if names and first and names != first and sorted(names) == sorted(first):
        raise ValueError(f"X has the columns {names}, but needs the same order as in fit: {first}.")


def _without_hidden_gaps(X: Any) -> Any:
    """scikit-learn would read masked cells, and the NaT in a table of dates, as numbers."""
    if np.ma.isMaskedArray(X):
        return np.ma.filled(X.astype(np.result_type(X.dtype, np.float32)), np.nan)
    sample = np.asarray(X.head(1)) if hasattr(X, "head") else X
    if isinstance(sample, np.ndarray) and sample.dtype.kind in "Mm":
        for row, column in np.argwhere(np.isnat(np.asarray(X)).reshape(len(X), -1))[:1]:
            names = column_names(X)
            name = names[column] if names else int(column)
            raise ValueError(_complaint(name, row, "a missing value (NaT)", "Impute it"))
    return X


def _complaint(column: str | int, row: int, what: str, remedy: str) -> str:
    return f"Column {column!r} of X holds {what} in row {row}. {remedy} {_RECIPE}"


def _complaints(X: Any) -> Iterator[str]:
    for name, rows, cells in _suspect_columns(X):
        for row, cell in zip(rows, cells):
            if fault := _fault(cell):
                yield _complaint(name, row, *fault)


def _suspect_columns(X: Any) -> Iterator[tuple[str | int, Any, Any]]:
    """The name, row numbers and cells of each column that is not all finite numbers."""
    if sparse.issparse(X):
        stored = X.tocoo()
        for entry in np.flatnonzero(~np.isfinite(stored.data)):
            yield int(stored.col[entry]), [stored.row[entry]], [stored.data[entry]]
        return
    table = _as_table(X)
    names = column_names(X)
    for place, cells in enumerate(table.T):
        try:
            clean = np.isfinite(cells.astype(np.float64)).all()
        except (ValueError, TypeError):
            clean = False
        if not clean:
            yield names[place] if names else place, range(len(cells)), cells


def _as_table(X: Any) -> Array:
    """`X` with two axes, or an empty table if its fault lies in no one column."""
    try:
        table = np.asarray(X)
    except (ValueError, TypeError):
        return np.empty((0, 0))
    return table if table.ndim == 2 and table.dtype.kind in "fOUS" else np.empty((0, 0))


def _fault(cell: Any) -> tuple[str, str] | None:
    """What is wrong with a cell, and the remedy."""
    if hasattr(cell, "isoformat"):
        return f"a date ({cell})", "Turn it into a number"
    try:
        value = np.nan if _is_missing(cell) else float(cell)
    except ValueError:
        return f"text ({str(cell)!r})", "Encode it"
    except TypeError:
        return None
    if np.isfinite(value):
        return None
    return ("a missing value (NaN)", "Impute it") if np.isnan(value) else ("infinity", "Replace it")
