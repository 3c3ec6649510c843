"""One call of `fit`: its settings, and what it works on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from canter import checks
from canter.codegen import target
from canter.compiled.graphs import Objective
from canter.metrics import by_name
from canter.optimizers.base import Optimizer
from canter.training.company import Company

if TYPE_CHECKING:
    from canter.network import Network

Callback = Callable[[Any, Any], Any]


class Patient:
    """A callback that need not be called after each epoch, and catches up from the history."""

    def wait(self) -> int:
        """The most epochs until its next call: at least 1."""
        raise NotImplementedError


def wants_bfloat16(precision: str | None, dtype: np.dtype[Any]) -> bool:
    """Whether products are to be in bfloat16: asked for, and in the processor."""
    if precision is None or precision == dtype.name:
        return False
    if precision != "bfloat16" or dtype != np.float32:
        raise ValueError(
            f'precision must be None or, for a float32 network, "bfloat16", but is {precision!r}.'
        )
    return target.current().bfloat16


@dataclass
class Options:
    epochs: int
    batch_size: int | None
    shuffle: bool
    sample_weight: Any
    class_weight: Any
    validation: Any
    patience: int | None
    metrics: Any
    callbacks: Any
    checkpoint: Any
    init_bias: bool
    bfloat16: bool
    comm: Any
    progress: bool

    def check(self) -> None:
        """Validate the settings, and put them in their usual form."""
        self.epochs = checks.whole(self.epochs, "epochs", 0)
        if self.batch_size is not None:
            self.batch_size = checks.whole(self.batch_size, "batch_size")
        if self.patience is not None:
            self.patience = checks.whole(self.patience, "patience", 0)
        self.metrics = by_name(self.metrics)
        given = self.callbacks
        self.callbacks = [given] if callable(given) else list(given or ())
        if not all(map(callable, self.callbacks)):
            raise TypeError("Each callback must be a function (net, history).")

    @property
    def scores_epochs(self) -> bool:
        return self.validation is not None or bool(self.metrics)


class Call(NamedTuple):
    network: "Network"
    objective: Objective
    optimizer: Optimizer
    options: Options
    company: Company
    calls_back: bool
    """Some process has callbacks, so anything in the network may change between epochs."""

    def unwatched_epochs(self) -> int:
        """How many may pass before Python has anything to do between them."""
        options = self.options
        if options.patience is not None or options.scores_epochs:
            return 1
        if self.calls_back and self.company.size > 1:
            return 1
        waits = (each.wait() if isinstance(each, Patient) else 1 for each in options.callbacks)
        return min(waits, default=options.epochs)
