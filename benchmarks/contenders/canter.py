"""canter, through its public interface and with its default settings."""

import io
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import canter as ct
from benchmarks import networks
from benchmarks.data import Data, gaussian, synthetic
from benchmarks.task import Task
from benchmarks.workloads import LEARNING_RATE, Workload


def users_swish(x: Any) -> Any:
    return x / (1 + np.exp(-x))


def users_lisht(x: Any) -> Any:
    return x * np.tanh(x)


USERS_FORMULAS = {formula.__name__: formula for formula in (users_swish, users_lisht)}


def activator(name: str) -> Any:
    return ct.activator(USERS_FORMULAS[name]) if name in USERS_FORMULAS else ct.activators[name]


def build_layer(layer: networks.Layer) -> Any:
    """The descriptions have canter's own names and order of arguments."""
    match layer:
        case networks.Residual(layers):
            return ct.Residual(*map(build_layer, layers))
        case networks.Conv(kernel, inputs, outputs, activation, keep_size):
            padding = ct.KeepSize if keep_size else 0
            return ct.Conv(kernel, inputs, outputs, activator(activation), padding=padding)
    fields = vars(layer).items()
    arguments = (activator(value) if name == "activation" else value for name, value in fields)
    return getattr(ct, type(layer).__name__)(*arguments)


def build(workload: Workload) -> Any:
    return ct.Network(*map(build_layer, workload.layers), seed=0, dtype=np.dtype(workload.dtype))


def fitting(net: Any, workload: Workload, data: Data, **settings: Any) -> Task:
    settings |= {"loss": ct.cross_entropy, "optimizer": ct.Adam(LEARNING_RATE, (0.9, 0.999))}
    fit = partial(net.fit, *data, epochs=workload.epochs, batch_size=workload.batch, **settings)
    data_bytes = sum(array.nbytes for array in data)
    return Task(lambda: fit()["loss"], workload.steps, trains=True, data_bytes=data_bytes)


def train(workload: Workload, data: Data | None = None, **settings: Any) -> Task:
    return fitting(build(workload), workload, data or synthetic(workload), **settings)


class Terminal(io.StringIO):
    """canter draws its progress bar only for a terminal."""

    def isatty(self) -> bool:
        return True


def train_in_terminal(workload: Workload) -> Task:
    task = train(workload)

    def run() -> Any:
        with redirect_stderr(Terminal()):
            return task.run()

    return Task(run, task.steps, trains=True)


def validate(workload: Workload, rows: int, inside_fit: bool) -> Task:
    """An epoch with validation, or one without and then a bare forward pass on the same rows."""
    net, held_out = build(workload), synthetic(workload.using(rows=rows))
    task = fitting(net, workload, synthetic(workload), validation=held_out if inside_fit else None)

    def run() -> Any:
        losses = task.run()
        if not inside_fit:
            net(held_out[0])
        return losses

    return Task(run, trains=True)


def own_loop(workload: Workload) -> Task:
    net, loss, optimizer = build(workload), ct.cross_entropy, ct.Adam(LEARNING_RATE, (0.9, 0.999))
    batches = list(zip(*(np.split(a, workload.steps) for a in synthetic(workload)), strict=True))

    def run() -> list[float]:
        losses = [net.step(x, y, loss=loss, optimizer=optimizer) for x, y in batches]
        return [sum(losses) / len(losses)]

    return Task(run, workload.steps, trains=True)


def predict(workload: Workload) -> Task:
    return Task(partial(build(workload), synthetic(workload)[0]))


def gradients(workload: Workload) -> Task:
    return Task(partial(build(workload).gradients, *synthetic(workload), loss=ct.cross_entropy))


def evaluate(workload: Workload) -> Task:
    settings = {"loss": ct.cross_entropy, "metrics": ["accuracy"]}
    return Task(partial(build(workload).evaluate, *synthetic(workload), **settings))


def jacobian(workload: Workload) -> Task:
    return Task(partial(build(workload).jacobian, synthetic(workload)[0]))


def save(workload: Workload) -> Task:
    """A trained network, so the file holds the optimizer's state too."""
    net, folder = build(workload), TemporaryDirectory()
    fitting(net, workload, synthetic(workload)).run()

    def run() -> Path:
        net.save(path := Path(folder.name, "model.safetensors"))
        return path

    return Task(run)


def load(workload: Workload) -> Task:
    saving = save(workload)
    path = saving.run()
    return Task(lambda owner_of_folder=saving: ct.load(path))


def activate(name: str, size: int, dtype: str, gradient: bool) -> Task:
    chosen = activator(name)
    return Task(partial(chosen.grad if gradient else chosen.f, gaussian(size, dtype=dtype)))
