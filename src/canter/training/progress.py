"""Progress bars: on terminals and in notebooks, and never in piped logs."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from canter import checks

_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"


def _bar(**options: Any) -> Any:
    if not ("ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())):
        return None
    from tqdm.auto import tqdm  # slow to import, and not needed where no one watches

    return tqdm(file=sys.stderr, dynamic_ncols=True, **options)


def epochs(count: int) -> Iterator[int]:
    """0, 1, …, count - 1, under a progress bar: HorseML's `@epochs`."""
    numbers = range(checks.whole(count, "The number of epochs", 0))
    bar = _bar(iterable=numbers, unit="epoch")
    return iter(numbers if bar is None else bar)


class Progress:
    """The bar of one `fit`."""

    def __init__(self, epochs: int, done: int, shown: bool) -> None:
        self._epochs = epochs
        self._bar = (
            _bar(total=epochs, initial=done, bar_format=_FORMAT, miniters=0, desc="epoch")
            if shown and epochs
            else None
        )

    def show(self, epochs: float, scores: Mapping[str, list[float]], loss: float) -> None:
        """`loss` is shown until the first epoch has given scores."""
        if self._bar is not None:
            latest = {name: values[-1] for name, values in scores.items() if values} or {
                "loss": loss
            }
            self._bar.set_description_str(
                f"epoch {max(int(-(-epochs // 1)), 1)}/{self._epochs}", refresh=False
            )
            self._bar.set_postfix_str(
                ", ".join(f"{n} {v:.4g}" for n, v in latest.items()), refresh=False
            )
            self._bar.update(min(epochs, self._epochs) - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
