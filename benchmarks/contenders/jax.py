"""JAX and Optax, jitted with donated buffers: a whole call as one scan, or step by step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from benchmarks.contenders.jax_model import Pass, activation, initial
from benchmarks.data import Data, as_images, gaussian, synthetic
from benchmarks.networks import BatchNorm
from benchmarks.task import Task
from benchmarks.workloads import LEARNING_RATE, Workload

# Handing each call to another thread costs more than a small step does.
jax.config.update("jax_cpu_enable_async_dispatch", False)

ADAM = optax.adam(LEARNING_RATE)
State = tuple[Any, Any, list[Array], Array]  # parameters, Adam's, BatchNorm's, the summed loss


def build(workload: Workload, data: Data | None = None) -> tuple[Any, Array, Array]:
    jax.config.update("jax_enable_x64", workload.dtype == "float64")
    random = np.random.default_rng(0)
    parameters = [initial(layer, random) for layer in workload.layers]
    x, y = data or synthetic(workload)
    return jax.device_put((parameters, np.moveaxis(as_images(x), 1, -1), y))


def starting_state(workload: Workload, parameters: Any) -> State:
    sizes = [layer.features for layer in workload.layers if isinstance(layer, BatchNorm)]
    running = [np.zeros((2, size)) for size in sizes]
    return jax.device_put((parameters, jax.jit(ADAM.init)(parameters), running, np.zeros(())))


def update(workload: Workload, bfloat16: bool, state: State, x: Array, y: Array) -> State:
    def batch_loss(parameters: Any) -> tuple[Array, list[Array]]:
        forward = Pass(bfloat16)
        logits = forward(workload.layers, parameters, x)
        chosen = jax.nn.one_hot(y, logits.shape[1], dtype=logits.dtype)
        return optax.softmax_cross_entropy(logits, chosen).mean(), forward.statistics

    parameters, moments, running, total = state
    (loss, statistics), gradients = jax.value_and_grad(batch_loss, has_aux=True)(parameters)
    changes, moments = ADAM.update(gradients, moments)
    running = optax.incremental_update(statistics, running, 0.1)
    return optax.apply_updates(parameters, changes), moments, running, total + loss


def scanned(step: Callable[..., State]) -> Callable[..., tuple[State, Array]]:
    @partial(jax.jit, donate_argnums=0)
    def run(state: State, x: Array, y: Array, order: Array) -> tuple[State, Array]:
        def batch(state: State, rows: Array) -> tuple[State, None]:
            return step(state, x[rows], y[rows]), None

        def epoch(state: State, batches: Array) -> tuple[State, Array]:
            state, _ = jax.lax.scan(batch, (*state[:3], jnp.zeros_like(state[3])), batches)
            return state, state[3]

        return jax.lax.scan(epoch, state, order)

    return run


def stepwise(step: Callable[..., State]) -> Callable[..., tuple[State, Any]]:
    @partial(jax.jit, donate_argnums=0)
    def batch(state: State, x: Array, y: Array, rows: Array) -> State:
        return step(state, x[rows], y[rows])

    def run(state: State, x: Array, y: Array, order: np.ndarray) -> tuple[State, list[float]]:
        totals = []
        for batches in order:
            state = (*state[:3], jnp.zeros_like(state[3]))
            for rows in batches:
                state = batch(state, x, y, rows)
            totals.append(float(state[3]))
        return state, totals

    return run


def train(workload: Workload, scan: bool, bfloat16: bool = False, data: Data | None = None) -> Task:
    """A last short batch is left out, since it would need a second compilation."""
    parameters, x, y = build(workload, data)
    state, random = starting_state(workload, parameters), np.random.default_rng(0)
    fit = (scanned if scan else stepwise)(partial(update, workload, bfloat16))
    batches = workload.rows // workload.batch
    rows = np.tile(np.arange(workload.rows, dtype=np.uint32), (workload.epochs, 1))

    def run() -> np.ndarray:
        nonlocal state
        order = random.permuted(rows, axis=1)[:, : batches * workload.batch]
        state, totals = fit(state, x, y, order.reshape(workload.epochs, batches, -1))
        return np.asarray(totals) / batches

    return Task(run, workload.steps, trains=True)


def own_loop(workload: Workload) -> Task:
    parameters, *data = build(workload)
    state = starting_state(workload, parameters)
    step = jax.jit(partial(update, workload, False), donate_argnums=0)
    pieces = (jax.device_put(np.split(np.asarray(array), workload.steps)) for array in data)
    batches = list(zip(*pieces, strict=True))

    def run() -> list[float]:
        nonlocal state
        state = (*state[:3], jnp.zeros_like(state[3]))
        for x, y in batches:
            state = step(state, x, y)
        return [float(state[3]) / len(batches)]

    return Task(run, workload.steps, trains=True)


def predict(workload: Workload) -> Task:
    parameters, x, _ = build(workload)
    forward = jax.jit(partial(Pass(), workload.layers))
    return Task(lambda: forward(parameters, x).block_until_ready())


def activate(name: str, size: int, dtype: str, gradient: bool) -> Task:
    jax.config.update("jax_enable_x64", dtype == "float64")
    x, function = jax.device_put(gaussian(size, dtype=dtype)), activation(name)
    compiled = jax.jit(jax.vmap(jax.grad(function)) if gradient else function)
    return Task(lambda: compiled(x).block_until_ready())
