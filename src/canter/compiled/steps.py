"""A training step's graph. Networks of one structure derive and compile it only once."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cached_property

from canter.compiled.data import Data
from canter.compiled.graphs import (
    Objective,
    Settings,
    add_updates,
    loss_and_gradients,
    summed_loss,
    traced,
)
from canter.functions.loss import last_activation
from canter.graph.structure import structure
from canter.graph.trace import Graph, Trace, tracing
from canter.layers.base import Layer
from canter.optimizers.base import Optimizer
from canter.parameter import Parameter
from canter.runtime.plans import Plan, shared
from canter.runtime.program import Program


class Step:
    """Traced as far as the loss. The gradients and the update follow from that and `_recipe`."""

    def __init__(
        self,
        network: Layer,
        trace: Trace,
        data: Data,
        rows: int,
        objective: Objective,
        optimizer: Optimizer,
        *,
        outputs: bool = False,
        bfloat16: bool = False,
    ) -> None:
        """For batches of up to `rows`."""
        trace.random = trace.batch_statistics = True
        self.trace, self.data, self.objective, self.optimizer = trace, data, objective, optimizer
        self.rows, self.rule = rows, optimizer.rule()
        with traced(network, data.x.shape[1:], trace, checked=True) as (_, output):
            if trace.merges_batch and rows > 1:
                raise ValueError(
                    "Flatten(keep_batch=False) cannot be trained on batches. Use Flatten()."
                )
            self.parameters = _trainable(network)
            self.ending, self.shape = last_activation(output)[0], output.shape
            self._total = summed_loss(objective.loss, output, data, objective.scale)
            self._forward = Graph(
                trace.dtype,
                output.node() if outputs else None,
                self._total.node(),
                dict(trace.assignments),
                guarded=True,
                distributed=trace.distributed,
                bfloat16=bfloat16,
                training=True,
            )
        optimizer.begin(self.parameters, self.rule.state)

    @cached_property
    def graph(self) -> tuple[Graph, Settings]:
        """The whole step, and the numbers that it wants from Python."""
        settings, parameters = Settings(), self.parameters
        with tracing(self.trace):
            loss, gradients = loss_and_gradients(
                self.objective, self._total, self.data, parameters, settings
            )
            add_updates(self.optimizer, self.rule, parameters, gradients, settings)
        assignments, count = self.trace.assignments, len(settings.columns)
        return replace(self._forward, loss=loss, assignments=assignments, settings=count), settings

    def compile(self) -> tuple[Program, Settings]:
        arrays = {id(node.array): node.array for node in self._forward.stored()}
        for parameter in self.parameters.values():
            states = self.optimizer.memory[parameter].arrays.values()
            arrays |= {id(each.array): each.array for each in (parameter, *states)}
        places, forms = {key: place for place, key in enumerate(arrays)}, self.data.forms()

        def make() -> tuple[Plan, Settings, list[int]]:
            graph, settings = self.graph
            order = [places[id(node.array)] for node in graph.stored()]
            return Plan.of(graph, forms, self.rows), settings, order

        plan, settings, order = shared((self._recipe(places), *forms.items(), self.rows), make)
        listed = list(arrays.values())
        return Program(plan, [listed[place] for place in order]), settings

    def _recipe(self, places: Mapping[int, int]) -> Hashable:
        """All that `graph` depends on. `places` numbers the arrays, by their identity."""
        parameters, optimizer = self.parameters.values(), self.optimizer
        trained = tuple((places[id(p.array)], p.shape, p.dtype) for p in parameters)
        update = self.rule, optimizer.clip_norm is None, optimizer.clocks(parameters)
        return structure(self._forward), trained, self.objective.key, update


def _trainable(network: Layer) -> dict[str, Parameter]:
    parameters = {key: p for key, p in network.state(trainable=True).items() if p.learned}
    if not parameters:
        raise ValueError("There is nothing to train: no layer has weights that are not frozen.")
    return parameters
