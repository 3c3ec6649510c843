"""All the programs of one network, compiled when first needed and dropped when a layer changes."""

from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from canter.caches import remembered
from canter.compiled.data import Data
from canter.compiled.graphs import (
    FINITE,
    Objective,
    Settings,
    loss_and_gradients,
    summed_loss,
    traced,
)
from canter.compiled.passes import Pass, batch_size, forward_size
from canter.compiled.steps import Step
from canter.compiled.trainer import Trainer
from canter.functions.loss import Loss, last_activation
from canter.graph import nodes, ops
from canter.graph.backward import backward
from canter.graph.tensor import ShapeError, Tensor
from canter.graph.trace import TARGET, Graph, Trace
from canter.layers.base import Layer
from canter.memory import Array, Shape, allocate
from canter.optimizers.base import Optimizer
from canter.parameter import Parameter


class Programs:
    def __init__(self, dtype: np.dtype[Any], layout: str) -> None:
        self.dtype, self.layout = dtype, layout
        self.shortcuts: dict[Hashable, Any] = {}
        self.spare: dict[Parameter, Array] = {}
        """Memory for a copy of the state. Fresh pages would cost more than the copying does."""
        self._passes: dict[Hashable, Pass] = {}
        self._shapes: dict[Shape, Shape] = {}
        self._parameters: dict[bool, list[Parameter]] = {}
        self._trainers: WeakKeyDictionary[Optimizer, dict[Hashable, Trainer]] = WeakKeyDictionary()

    def trace(self, **options: Any) -> Trace:
        return Trace(self.dtype, reversed_axes=self.layout == "WHCB", **options)

    def parameters(self, network: Layer, trainable: bool) -> list[Parameter]:
        """Those of `network.state`, without going through the layers each time."""
        return remembered(
            self._parameters, trainable, lambda: list(network.state(trainable).values())
        )

    def output_shape(self, network: Layer, shape: Shape) -> Shape:
        def make() -> Shape:
            with traced(network, shape, self.trace(unfitted=[])) as (_, output):
                return output.shape

        return remembered(self._shapes, shape, make)

    def forward(
        self, network: Layer, data: Data, random: bool = False, bfloat16: bool = False
    ) -> Pass:
        rows = forward_size(len(data))

        def make() -> Pass:
            trace = self.trace(random=random)
            with traced(network, data.x.shape[1:], trace) as (_, output):
                graph = Graph(self.dtype, output.node(), bfloat16=bfloat16)
            return Pass.compile(graph, data, rows, merges_batch=trace.merges_batch)

        return remembered(self._passes, ("forward", data.key(), rows, random, bfloat16), make)

    def scoring(
        self, network: Layer, data: Data, loss: Loss | None, outputs: bool, bfloat16: bool = False
    ) -> Pass:
        """The summed loss, the outputs, or both."""
        rows = forward_size(len(data))

        def make() -> Pass:
            with traced(network, data.x.shape[1:], self.trace(), checked=True) as (_, output):
                total = summed_loss(loss, output, data).node() if loss else None
                graph = Graph(
                    self.dtype, output.node() if outputs else None, total, bfloat16=bfloat16
                )
                ending = last_activation(output)[0]
            return Pass.compile(graph, data, rows, ending=ending)

        return remembered(
            self._passes, ("scoring", data.key(), rows, loss and loss.key, outputs, bfloat16), make
        )

    def gradients(self, network: Layer, data: Data, objective: Objective) -> Pass:
        rows = batch_size(len(data))

        def make() -> Pass:
            with traced(
                network, data.x.shape[1:], self.trace(batch_statistics=True), checked=True
            ) as (_, output):
                parameters, settings = (
                    {k: p for k, p in network.state().items() if p.learned},
                    Settings(),
                )
                total = summed_loss(objective.loss, output, data, objective.scale)
                loss, gradients = loss_and_gradients(objective, total, data, parameters, settings)
                return self._with_gradients(
                    gradients, data, rows, loss=loss, settings=len(settings.columns)
                )

        return remembered(self._passes, ("gradients", data.key(), rows, objective.key), make)

    def jacobian(self, network: Layer, data: Data) -> Pass:
        """The input's gradient for each of several cotangents in `y`, from one forward pass."""
        rows = forward_size(len(data))

        def make() -> Pass:
            assert data.y is not None
            with traced(network, data.x.shape[1:], self.trace()) as (x, output):
                given = Tensor.of(nodes.Input(data.y.shape[1:], True, (), TARGET))
                seeds = (ops.take(given, [n]).reshape(*output.shape) for n in range(given.shape[0]))
                found = (backward(output.node(), seed, [x.node()])[x.node()] for seed in seeds)
                stacked = ops.concat([gradient.reshape(1, -1) for gradient in found])
                return Pass.compile(Graph(self.dtype, stacked.node()), data, rows)

        return remembered(self._passes, ("jacobian", data.key(), rows), make)

    def pullback(self, network: Layer, data: Data) -> Pass:
        """The gradients of sum(outputs * y), for the input and for the parameters."""
        rows = batch_size(len(data))

        def make() -> Pass:
            assert data.y is not None
            with traced(network, data.x.shape[1:], self.trace()) as (x, output):
                given = Tensor.of(nodes.Input(data.y.shape[1:], True, (), TARGET, FINITE))
                if given.shape != output.shape and not given.size == output.size == 1:
                    raise ShapeError(
                        f"The cotangent's rows have shape {given.shape}, "
                        f"but the outputs' have {output.shape}."
                    )
                wanted = {k: p.stored() for k, p in network.state().items() if p.learned}
                seed = ops.real_rows_only(given.reshape(*output.shape))
                found = backward(output.node(), seed, [x.node(), *wanted.values()])
                gradients = {key: found[node] for key, node in wanted.items()}
                return self._with_gradients(gradients, data, rows, output=found[x.node()].node())

        return remembered(self._passes, ("pullback", data.key(), rows), make)

    def _with_gradients(
        self, gradients: dict[str, Tensor], data: Data, rows: int, **parts: Any
    ) -> Pass:
        arrays = {key: allocate(gradient.shape, self.dtype) for key, gradient in gradients.items()}
        assignments = {
            nodes.Stored(a.shape, False, (), a): gradients[key].node() for key, a in arrays.items()
        }
        return Pass.compile(
            Graph(self.dtype, assignments=assignments, **parts), data, rows, gradients=arrays
        )

    def trainer(
        self,
        network: Layer,
        data: Data,
        rows: int,
        objective: Objective,
        optimizer: Optimizer,
        *,
        many: bool = False,
        distributed: bool = False,
        **options: bool,
    ) -> Trainer:
        """`many`: for calls of many steps. Single steps rely on a job that no one else rewrites."""
        trainers = self._trainers.setdefault(optimizer, {})
        key = (data.key(), rows, objective.key, many, distributed, *options.items())
        if key in trainers and not trainers[key].suits(optimizer):
            del trainers[key]

        def make() -> Trainer:
            trace = self.trace(distributed=distributed)
            return Trainer(Step(network, trace, data, rows, objective, optimizer, **options))

        return remembered(trainers, key, make)
