"""PyTorch with fused Adam and no DataLoader, eager or compiled."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks import networks
from benchmarks.data import Data, as_images, gaussian, synthetic
from benchmarks.networks import planar
from benchmarks.task import Task
from benchmarks.workloads import LEARNING_RATE, Workload

# Adam's moments turn subnormal in long runs, and that is slow on many processors.
torch.set_flush_denormal(True)

aten = torch.ops.aten
ACTIVATIONS = {
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "elu": nn.ELU,
    "selu": nn.SELU,
    "leakyrelu": nn.LeakyReLU,
    "softplus": nn.Softplus,
    "softsign": nn.Softsign,
    "swish": nn.SiLU,
    "hardswish": nn.Hardswish,
    "mish": nn.Mish,
}
# The kernels behind autograd, called directly to spare PyTorch the graph and the forward pass.
GRADIENTS = {
    "relu": lambda ones, x: aten.threshold_backward(ones, x, 0),
    "tanh": lambda ones, x: aten.tanh_backward(ones, x.tanh()),
    "sigmoid": lambda ones, x: aten.sigmoid_backward(ones, x.sigmoid()),
    "elu": lambda ones, x: aten.elu_backward(ones, 1, 1, 1, False, x),
    "softplus": lambda ones, x: aten.softplus_backward(ones, x, 1, 20),
    "swish": aten.silu_backward,
    "mish": aten.mish_backward,
}


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def build_layer(layer: networks.Layer) -> nn.Module:
    match layer:
        case networks.Dense(inputs, outputs):
            return nn.Linear(inputs, outputs)
        case networks.Conv(kernel, inputs, outputs):
            return nn.Conv2d(inputs, outputs, planar(kernel), padding=planar(layer.padding, 0))
        case networks.MaxPool(kernel):
            return nn.MaxPool2d(planar(kernel))
        case networks.BatchNorm(features):
            return nn.BatchNorm2d(features)
        case networks.Residual(layers):
            return Residual(*build_layers(layers))
    return getattr(nn, type(layer).__name__)(*vars(layer).values())


def build_layers(layers: networks.Layers) -> list[nn.Module]:
    modules = []
    for layer in layers:
        modules.append(build_layer(layer))
        if (name := getattr(layer, "activation", "identity")) != "identity":
            modules.append(nn.ReLU(inplace=True) if name == "relu" else ACTIVATIONS[name]())
    return modules


def build(
    workload: Workload, channels_last: bool = False, data: Data | None = None
) -> tuple[nn.Module, Tensor, Tensor]:
    torch.manual_seed(0)
    model = nn.Sequential(*build_layers(workload.layers)).to(getattr(torch, workload.dtype))
    inputs, labels = data or synthetic(workload)
    x, y = torch.from_numpy(as_images(inputs)), torch.from_numpy(labels)
    if channels_last:
        model, x = (item.to(memory_format=torch.channels_last) for item in (model, x))
    return model, x, y


def compile_anew(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    # After a few networks Dynamo would reach its limit of recompilations, and go back to eager.
    torch.compiler.reset()
    return torch.compile(function, dynamic=False)


def adam(model: nn.Module) -> torch.optim.Adam:
    return torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)


def stepper(
    model: nn.Module, optimizer: torch.optim.Adam, compiled: bool = False, bfloat16: bool = False
) -> Callable[[Tensor, Tensor], float]:
    def batch_loss(x: Tensor, y: Tensor) -> Tensor:
        return cross_entropy(model(x), y)

    forward = torch.autocast("cpu", torch.bfloat16)(batch_loss) if bfloat16 else batch_loss
    forward = compile_anew(forward) if compiled else forward

    def step(x: Tensor, y: Tensor) -> float:
        optimizer.zero_grad()
        loss = forward(x, y)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def train(
    workload: Workload, data: Data | None = None, channels_last: bool = False, **settings: bool
) -> Task:
    model, x, y = build(workload, channels_last, data)
    step = stepper(model, adam(model), **settings)
    # index_select is the faster gather, but only indexing keeps the memory format.
    gather = x.__getitem__ if channels_last else partial(x.index_select, 0)

    def epoch() -> float:
        batches = torch.randperm(len(x)).split(workload.batch)
        return sum(step(gather(rows), y.index_select(0, rows)) for rows in batches) / len(batches)

    return Task(lambda: [epoch() for _ in range(workload.epochs)], workload.steps, trains=True)


def own_loop(workload: Workload) -> Task:
    model, x, y = build(workload)
    step = stepper(model, adam(model))
    inputs, labels = x.split(workload.batch), y.split(workload.batch)
    return Task(lambda: [sum(map(step, inputs, labels)) / len(inputs)], len(inputs), trains=True)


def predict(workload: Workload, channels_last: bool = False, compiled: bool = False) -> Task:
    model, x, _ = build(workload, channels_last)
    model.eval().requires_grad_(False)
    return Task(partial(compile_anew(model) if compiled else model, x))


def gradients(workload: Workload) -> Task:
    model, x, y = build(workload)
    parameters = list(model.parameters())
    return Task(lambda: torch.autograd.grad(cross_entropy(model(x), y), parameters))


def evaluate(workload: Workload) -> Task:
    model, x, y = build(workload)

    @torch.inference_mode()
    def run() -> tuple[float, float]:
        logits = model(x)
        return cross_entropy(logits, y).item(), (logits.argmax(1) == y).sum().item() / len(y)

    return Task(run)


def jacobian(workload: Workload) -> Task:
    model, x, _ = build(workload)
    return Task(partial(torch.vmap(torch.func.jacrev(model.requires_grad_(False))), x))


def save(workload: Workload) -> Task:
    """The weights and the optimizer's state, as in canter's file."""
    (model, x, y), folder = build(workload), TemporaryDirectory()
    stepper(model, optimizer := adam(model))(x, y)

    def run() -> Path:
        path = Path(folder.name, "model.pt")
        torch.save((model.state_dict(), optimizer.state_dict()), path)
        return path

    return Task(run)


def load(workload: Workload) -> Task:
    saving, model = save(workload), build(workload)[0]
    path, optimizer = saving.run(), adam(model)

    def run(owner_of_folder: Task = saving) -> None:
        weights, state = torch.load(path)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)

    return Task(run)


def activate(name: str, size: int, dtype: str, gradient: bool) -> Task:
    x = torch.from_numpy(gaussian(size, dtype=dtype))
    if gradient:
        return Task(partial(GRADIENTS[name], torch.ones_like(x), x))
    return Task(partial(ACTIVATIONS[name]().forward, x))
