"""Progress bars: on terminals and in notebooks, and never in piped logs."""

import sys
import warnings
from collections.abc import Iterator
from time import perf_counter
from typing import Any

from canter import checks
from canter.training.history import History

_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
_REDRAW_SECONDS = 0.1


def _bar(**options: Any) -> Any:
    """A bar that is inside another one goes away when it is done."""
    if "ipykernel" in sys.modules:
        with warnings.catch_warnings(action="ignore"):  # without widgets, it falls back to text
            from tqdm.auto import tqdm
    elif hasattr(sys.stderr, "isatty") and sys.stderr.isatty():
        from tqdm.std import tqdm  # type: ignore[assignment]
    else:
        return None
    return tqdm(dynamic_ncols=True, leave=None, **options)


def epochs(count: int) -> Iterator[int]:
    """0, 1, …, count - 1, under a progress bar: HorseML's `@epochs`."""
    numbers = range(checks.whole(count, "The number of epochs", 0))
    bar = _bar(iterable=numbers, unit="epoch")
    return iter(numbers if bar is None else bar)


class Progress:
    """The bar of one `fit`."""

    def __init__(self, epochs: int, history: History, shown: bool) -> None:
        self._epochs, self._history, self._bar = epochs, history, None
        if shown and history.epochs < epochs:
            done, title = history.epochs, self._title(history.epochs + 1)
            self._bar = _bar(total=epochs, initial=done, desc=title, bar_format=_FORMAT)
        self.shown = self._bar is not None
        self._loss, self._rows, self._due = 0.0, 0, 0.0

    def _title(self, epoch: int) -> str:
        return f"epoch {epoch:{len(str(self._epochs))}}/{self._epochs}"

    def show(self, place: int, steps: int, loss: float, rows: int) -> None:
        """At `place` of an epoch's `steps`, after `rows` more rows with this summed loss."""
        self._loss, self._rows = (self._loss + loss, self._rows + rows) if place else (0.0, 0)
        if (now := perf_counter()) >= self._due:
            self._due = now + _REDRAW_SECONDS
            done = self._history.epochs
            self._draw(done + bool(place), done + (min(place / steps, 0.999) if steps else 0))

    def _draw(self, epoch: int, share: float) -> None:
        bar: Any = self._bar
        scores = {name: values[-1] for name, values in self._history.items() if len(values)}
        if self._rows:
            scores["loss"] = self._loss / self._rows
        bar.n = share
        bar.set_description_str(self._title(epoch), refresh=False)
        # Callbacks may have put anything in the history.
        numbers = (f"{name} {v:.4g}" for name, v in scores.items() if isinstance(v, float))
        bar.set_postfix_str(", ".join(numbers))

    def finish(self) -> None:
        """The bar ends full, also where training stopped early."""
        if self._bar is not None:
            self._bar.total = done = self._history.epochs
            self._draw(done, done)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
