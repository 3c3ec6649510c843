"""`Loss`: a formula of output and target, with what it needs to know of both."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from canter.formula.tracing import Formula, instantiate
from canter.functions.activator import Activation
from canter.functions.traced import Traced, variant
from canter.graph import nodes
from canter.graph.tensor import ShapeError, Tensor
from canter.graph.trace import TARGET, active
from canter.memory import Shape

REDUCTIONS = ("mean", "sum", "none")


class Need(NamedTuple):
    """Outputs from 0 to `most`, with the words for an error."""

    what: str
    most: float
    remedy: str


def last_activation(output: Tensor) -> tuple[Activation | None, Tensor]:
    """The activation that gave `output`, if one did, and its argument."""
    node, activations = output.node(), active().activations
    while node not in activations and isinstance(node, nodes.Reshape):
        node = node.inputs[0]
    activation, argument = activations.get(node, (None, node))
    return activation, Tensor.of(argument).reshape(*output.shape)


@dataclass(frozen=True, eq=False)
class Loss:
    """Call it with outputs and targets for its value, or with settings alone for a changed loss."""

    sample_axes: ClassVar[int] = 0
    """The axes that the outputs for one loss value have."""

    traced: Traced
    valid: tuple[float, float] = (-math.inf, math.inf)
    """The range of the targets."""
    whole: bool = False
    link: Activation | None = None
    linked: Callable[..., Any] | None = None
    """For a loss that needs positive outputs: its formula in the value before the link."""

    @property
    def name(self) -> str:
        return self.traced.name

    @cached_property
    def key(self) -> tuple[Any, ...]:
        """Equal for losses that compute the same."""
        return self.traced.key if self.traced.builtin else (self.traced.body,)

    def __call__(
        self,
        outputs: Any = None,
        targets: Any = None,
        *values: Any,
        reduction: str | None = None,
        **settings: Any,
    ) -> Any:
        from canter.compiled.losses import loss_alone

        if targets is None:
            if reduction or np.ndim(outputs):
                raise TypeError(f"{self.name} needs both outputs and targets.")
            return self.with_settings(*([] if outputs is None else [outputs]), **settings)
        if values and isinstance(values[-1], str) and values[-1] in REDUCTIONS:
            values, reduction = values[:-1], values[-1]
        chosen = self.with_settings(*values, **settings)
        if isinstance(outputs, Formula) and not self.sample_axes:  # a part of a user's loss
            return instantiate(chosen.traced.body, output=outputs, target=targets)
        return loss_alone(chosen, outputs, targets, "mean" if reduction is None else reduction)

    def with_settings(self, *values: Any, **settings: Any) -> Self:
        return variant(self._changed_to, values, settings) if values or settings else self

    def _changed_to(self, values: tuple[Any, ...], settings: dict[str, Any]) -> Self:
        return replace(self, traced=self.traced.with_settings(values, settings))

    @property
    def reads_logits(self) -> bool:
        from_logits: bool = self.traced.settings.get("from_logits", True)
        return self.link is not None and not self.linked and from_logits

    @property
    def need(self) -> Need | None:
        """What the outputs must be, unless any number will do."""
        if self.linked:
            return Need("positive outputs", math.inf, "End the network in exp or softplus.")
        if self.link and not self.reads_logits:
            return Need("probabilities", 1, "For logits, leave from_logits=True.")
        return None

    def target(self, given: Shape, output: Shape) -> Tensor:
        """The targets as a tensor, if samples of shape `given` suit outputs of shape `output`."""
        if given != output and not math.prod(given) == math.prod(output) == 1:
            hint = " For class labels, use cross_entropy." if math.prod(given) == 1 else ""
            raise ShapeError(
                f"{self.name} needs targets of the outputs' shape, {output} for each row, "
                f"but they have shape {given}.{hint}"
            )
        targets = nodes.Input(given, True, (), TARGET, self.valid, self.whole)
        return Tensor.of(targets).reshape(*output)

    def elements(self, output: Tensor, target: Tensor) -> Any:
        """The values whose mean is the loss."""
        activation, argument = last_activation(output)
        at_link = self.link is not None and getattr(activation, "key", None) == self.link.key
        if self.linked and at_link:
            return self.linked(argument, target)
        if self.linked and activation and not activation.is_positive():
            raise ValueError(
                f"{self.name} needs positive outputs, but the network ends in {activation!r}. "
                "End it in exp or softplus."
            )
        if at_link:
            return self.with_settings(from_logits=True).compute(argument, target)
        return self.compute(output, target)

    def compute(self, output: Tensor, target: Tensor) -> Any:
        value = instantiate(self.traced.body, output=output, target=target)
        return Tensor(value.expr, output.shape, True)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # it never changes, and a copy through pickle would lose its function

    def __reduce__(self) -> Any:
        from canter.functions.losses import named

        if self.traced.builtin:
            return named, (self.name, self.traced.settings)
        return Loss, (self.traced.portable(),)

    def __repr__(self) -> str:
        return str(self.traced)


def loss(function: Callable[..., Any]) -> Loss:
    """Make a loss from a function of one output and its target. Other arguments are settings."""
    if isinstance(function, Loss):
        return function
    return Loss(Traced.of(function, ("output", "target")))
