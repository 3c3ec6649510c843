"""Formulas on PyTorch's tensors."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from canter.formula.derivative import derivative
from canter.formula.expr import Expr, leaf, replace_leaves, walk


def _gate(value: torch.Tensor, opening: torch.Tensor) -> torch.Tensor:
    return torch.where(opening == 0, 0, value * opening)


FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "max": torch.maximum,
    "min": torch.minimum,
    "gate": _gate,
    "softplus": lambda x: torch.logaddexp(x, x.new_zeros(())),
    "normal_cdf": lambda x: torch.erfc(x * -(0.5**0.5)) / 2,
    **{op: getattr(torch, f"logical_{op}") for op in ("and", "or", "not")},
    **{op: getattr(torch, op) for op in ("add", "sub", "mul", "div", "neg", "abs", "sqrt", "pow")},
    **{op: getattr(torch, op) for op in ("lt", "le", "eq", "where", "sin", "cos", "erf")},
    **{op: getattr(torch, op) for op in ("exp", "expm1", "log", "log1p", "tanh", "sigmoid")},
}


def evaluate(formula: Expr, tensors: Mapping[Any, torch.Tensor]) -> torch.Tensor:
    """The formula's value, given a tensor for each of its leaves, of which there must be one."""
    numbers = {name: leaf(number) for number, name in enumerate(tensors)}
    return _apply(replace_leaves(formula, numbers.get), *tensors.values())


class _Evaluation(torch.autograd.Function):
    """A formula whose leaves are the numbers of its arguments.

    Its slopes are canter's own, because with autograd's the branch that `where` does not take can
    turn a gradient into NaN.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(formula: Expr, *tensors: torch.Tensor) -> torch.Tensor:
        values = {leaf(number): tensor for number, tensor in enumerate(tensors)}
        for expr in walk(formula):
            if expr.op == "constant":
                values[expr] = torch.tensor(
                    expr.value, dtype=tensors[0].dtype, device=tensors[0].device
                )
            elif expr.args:
                values[expr] = FUNCTIONS[expr.op](*(values[arg] for arg in expr.args))
        return values[formula] if formula.args else values[formula].clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.formula, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        tensors = ctx.saved_tensors

        def pulled_back(number: int) -> torch.Tensor:
            formula = derivative(ctx.formula, leaf(number), precise=True)
            slope = _apply(formula, *tensors)
            return (gradients[0] * slope).sum_to_size(tensors[number].shape)

        wanted = enumerate(ctx.needs_input_grad[1:])
        return None, *(pulled_back(number) if needed else None for number, needed in wanted)


_apply: Callable[..., torch.Tensor] = _Evaluation.apply
