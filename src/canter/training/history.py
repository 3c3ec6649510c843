"""What `fit` returns."""

from typing import Any


class History(dict[str, list[float]]):
    """For "loss" and each other score, one value for each epoch."""

    best_epoch: int | None = None
    """With `patience`: the epoch, counted from 0, whose state the network has."""

    @property
    def epochs(self) -> int:
        return len(self["loss"])

    def plot(self) -> Any:
        """The learning curves, as a matplotlib figure."""
        from canter.interop.plots import plot_history

        return plot_history(self)
