"""Pictures, through matplotlib."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from canter.extras import require
from canter.functions.activator import Activator
from canter.functions.activators import ACTIVATORS, as_activator


def _panels(count: int, most_columns: int, width: float, height: float) -> tuple[Any, Any]:
    columns = min(count, most_columns)
    rows = -(-count // columns)
    figure = require("matplotlib.pyplot", "plot").figure(
        figsize=(width * columns, height * rows), layout="constrained"
    )
    panels = [figure.add_subplot(rows, columns, number + 1) for number in range(count)]
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _drawable(given: Any) -> Activator:
    activator = as_activator(given)
    if not isinstance(activator, Activator):
        raise TypeError(f"{activator!r} is no function of one number, and cannot be drawn.")
    return activator


def plot_activators(*given: Any) -> Any:
    activators = [_drawable(item) for item in given or ACTIVATORS.values()]
    figure, panels = _panels(len(activators), 3 if len(activators) < 10 else 5, 2.4, 1.9)
    x = np.linspace(-4, 4, 801)
    for panel, activator in zip(panels, activators):
        panel.plot(x, activator.f(x), label="value")
        panel.plot(x, activator.grad(x), "--", label="gradient")
        panel.axhline(0, color="0.8", linewidth=0.8, zorder=0)
        panel.set_title(repr(activator), fontsize="medium")
    panels[0].legend(frameon=False)
    return figure


def plot_history(history: Mapping[str, list[float]]) -> Any:
    names = [name for name in history if not name.startswith("val_")]
    figure, panels = _panels(len(names), 3, 4.5, 3.2)
    best = getattr(history, "best_epoch", None)
    for panel, name in zip(panels, names):
        for key, label in ((name, "training"), (f"val_{name}", "validation")):
            if values := history.get(key):
                style = ".-" if len(values) < 40 else "-"
                panel.plot(range(1, len(values) + 1), values, style, label=label)
        if best is not None:
            panel.axvline(best + 1, color="0.6", linestyle=":", label="best epoch")
        panel.set(xlabel="epoch", ylabel=name)
        panel.xaxis.get_major_locator().set_params(integer=True)
    panels[0].legend(frameon=False)
    return figure
