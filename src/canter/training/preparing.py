"""From the arguments of `fit` to what it trains on and what it validates on."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from numbers import Real
from operator import length_hint
from typing import TYPE_CHECKING, Any

from canter.arrays import column_names
from canter.compiled.data import Data
from canter.training import edge, splitting
from canter.training.company import Company
from canter.training.options import Call
from canter.training.sources import Arrays, Batches, Source

if TYPE_CHECKING:
    from canter.network import Network


@dataclass
class Loader:
    """The user's iterable of batches, as data that programs can read."""

    network: "Network"
    items: Any

    def __post_init__(self) -> None:
        if isinstance(self.items, Iterator):
            raise TypeError(
                "Batches must come from something that can be iterated again, such as a list or "
                "a DataLoader, not from a generator."
            )
        if not _is_iterable(self.items):
            raise TypeError("y is missing. Without it, x must be an iterable of (x, y) batches.")

    def __iter__(self) -> Iterator[Data]:
        standing = self.network.standing
        for item in self.items:
            data = edge.batch(self.network, item)
            standing.columns = standing.columns or column_names(item[0])
            yield data

    def __length_hint__(self) -> int:
        return length_hint(self.items)


def prepare(call: Call, x: Any, y: Any) -> tuple[Source, Iterable[Data] | None]:
    """The source of the steps, and the validation data."""
    network, given = call.network, call.options.validation
    source, held = (_batches(call, x), None) if y is None else _arrays(call, x, y)
    network.standing.sample_shape = source.example().x.shape[1:]
    if given is None:
        return source, None
    if held is None and (isinstance(given, str) or not _is_iterable(given)):
        kind = type(given).__name__
        raise TypeError(f"validation must be (x, y), batches or a fraction, but is of type {kind}.")
    if held is None and not _is_pair(given):
        return source, Loader(network, given)
    return source, [_normalized(held or edge.batch(network, given), call.company)]


def _batches(call: Call, items: Any) -> Source:
    options = call.options
    weighted = options.sample_weight is not None or options.class_weight is not None
    if weighted or isinstance(options.validation, Real):
        raise ValueError(
            "A validation fraction, sample_weight and class_weight need arrays. With batches, "
            "pass validation=(x, y), and give each batch as (x, y, weights)."
        )
    return Batches(call, Loader(call.network, items))


def _arrays(call: Call, x: Any, y: Any) -> tuple[Source, Data | None]:
    network, objective, _, options, company, _ = call
    standing, held = network.standing, None
    standing.columns = company.from_first(lambda: standing.columns or column_names(x))
    data = edge.pairs(network, x, y, options.sample_weight)[0]
    if isinstance(options.validation, Real):
        data, held = splitting.split(data, options.validation, objective.loss, standing.seed)
    if options.class_weight is not None:
        data = splitting.with_class_weights(call, data)
    return Arrays(call, data if objective.count_weights else _normalized(data, company)), held


def _normalized(data: Data, company: Company) -> Data:
    """With the weights scaled to mean 1 over the rows in use of all processes."""
    company.agree(lambda: {"use of weights": data.weights is None})
    if data.weights is None:
        return data
    weight, rows = map(sum, zip(*company.gather((splitting.weight_of(data), len(data)))))
    if not weight:
        raise ValueError("The weights of all rows are 0.")
    return replace(data, weights=data.weights / (weight / rows))


def _is_iterable(given: Any) -> bool:
    """And no array."""
    iterable = isinstance(given, Iterable) or hasattr(given, "__getitem__")
    return iterable and not hasattr(given, "shape")


def _is_pair(given: Any) -> bool:
    """`(x, y)` or `(x, y, weights)`, as opposed to an iterable of such batches."""
    if not isinstance(given, tuple | list):
        return False

    def is_batch(item: Any) -> bool:
        if not isinstance(item, tuple | list) or len(item) not in (2, 3):
            return False
        return hasattr(item[0], "shape") or (isinstance(item, tuple) and isinstance(given, list))

    return not all(map(is_batch, given))
