"""The settings of one call of `fit`, checked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from canter import checks
from canter.codegen import target
from canter.metrics import by_name

Callback = Callable[[Any, Any], Any]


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

    def __post_init__(self) -> None:
        self.epochs = checks.whole(self.epochs, "epochs", 0)
        self.batch_size = (
            None if self.batch_size is None else checks.whole(self.batch_size, "batch_size")
        )
        self.patience = (
            None if self.patience is None else checks.whole(self.patience, "patience", 0)
        )
        self.metrics = by_name(self.metrics)
        self.callbacks = [self.callbacks] if callable(self.callbacks) else list(self.callbacks)
        if not all(map(callable, self.callbacks)):
            raise TypeError("Each callback must be a function (net, history).")

    @property
    def watches_epochs(self) -> bool:
        """Whether Python has anything to do between epochs."""
        return (
            self.validation is not None
            or self.patience is not None
            or bool(self.metrics or self.callbacks)
        )
