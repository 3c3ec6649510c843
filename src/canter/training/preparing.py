"""From the arguments of `fit` to what it trains on and what it validates on."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from numbers import Real
from operator import length_hint
from typing import TYPE_CHECKING, Any

from canter.arrays import with_whole_rows
from canter.compiled.data import Data
from canter.training import edge, splitting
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
        for item in self.items:
            data = edge.batch(self.network, item)
            edge.remember_columns(self.network, item[0])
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
    return source, [splitting.normalized(held or edge.batch(network, given), call.company)]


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
    edge.remember_columns(network, x)
    standing.columns = company.from_first(lambda: standing.columns)
    data = edge.pairs(network, x, y, options.sample_weight)[0]
    shuffled = options.shuffle and (options.batch_size or len(data)) < len(data)
    if shuffled and not options.callbacks:  # a callback may change x in place
        data = replace(data, x=with_whole_rows(data.x))
    if isinstance(options.validation, Real):
        data, held = splitting.split(data, options.validation, objective.loss, standing.seed)
    if options.class_weight is not None:
        data = splitting.with_class_weights(call, data)
    if not objective.count_weights:
        data = splitting.normalized(data, company)
    return Arrays(call, data), held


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
