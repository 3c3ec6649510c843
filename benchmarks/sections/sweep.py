"""Networks drawn at random, which nobody can have tuned for."""

from collections.abc import Iterator
from random import Random

from benchmarks.cases import Case, Options, Table
from benchmarks.entries import training
from benchmarks.networks import Conv, Dense, Layer, MaxPool
from benchmarks.workloads import POOL, Workload, headed, perceptron, same_size

# Deep stacks of the last two barely learn, and the loss has to fall.
CENTRED = ("relu", "tanh", "elu", "selu", "leakyrelu", "softsign", "swish", "hardswish", "mish")
ACTIVATIONS = (*CENTRED, "sigmoid", "softplus")

EPOCH_FLOPS = 3e9
FEWEST_STEPS, MOST_STEPS = 4, 300


def odd(random: Random, low: int, high: int) -> int:
    """Uniform on a logarithmic scale, so that small sizes are as likely as large ones."""
    return int(low * (high / low) ** random.random()) | 1


def dense(random: Random, widths: list[int], batch: int, choices: tuple[str, ...]) -> Workload:
    classes, activation = random.randint(2, 21), random.choice(choices)
    return perceptron(*widths, classes, batch=batch, steps=1, activation=activation)


def odd_widths(random: Random, batch: int) -> Workload:
    widths = [odd(random, 10, 400) for _ in range(random.randint(2, 4))]
    return dense(random, widths, batch, ACTIVATIONS)


def wide_input(random: Random) -> Workload:
    widths = [odd(random, 4000, 20_000), odd(random, 16, 100)]
    return dense(random, widths, random.choice((20, 50, 100)), ACTIVATIONS)


def deep_and_narrow(random: Random) -> Workload:
    widths = [odd(random, 10, 40)] * random.randint(10, 20)
    return dense(random, widths, random.choice((20, 50, 100)), CENTRED)


def long_kernel(random: Random) -> Workload:
    sample, channels = (random.randint(1, 8), odd(random, 200, 800)), odd(random, 6, 24)
    conv = same_size((odd(random, 15, 65),), sample[0], channels, random.choice(CENTRED))
    body = (conv, MaxPool((random.choice((2, 4)),)))
    return headed(sample, body, random.randint(2, 12), batch=random.choice((7, 20, 50)), steps=1)


def small_images(random: Random) -> Workload:
    sample = (random.randint(1, 4), odd(random, 16, 36), odd(random, 16, 36))
    first, second, size = odd(random, 5, 20), odd(random, 9, 36), random.choice((3, 5))
    activation = random.choice(CENTRED)
    body = (Conv((size, size), sample[0], first, activation), POOL)
    body += (same_size((3, 3), first, second, activation), POOL)
    return headed(sample, body, random.randint(2, 12), batch=random.choice((7, 20, 50)), steps=1)


def draw(seed: int) -> dict[str, Workload]:
    random = Random(seed)
    return {
        **{f"batch-{batch}": odd_widths(random, batch) for batch in (1, 7, 20, 1500)},
        "wide-input": wide_input(random),
        "deep": deep_and_narrow(random),
        "long-kernel": long_kernel(random),
        "images": small_images(random),
    }


def layer_text(layer: Layer) -> str:
    if isinstance(layer, Conv | MaxPool):
        kernel = "x".join(map(str, layer.kernel))
        return f"conv {kernel} to {layer.outputs}" if isinstance(layer, Conv) else f"pool {kernel}"
    return str(layer.outputs) if isinstance(layer, Dense) else ""


def describe(workload: Workload) -> str:
    parts = [text for layer in workload.layers if (text := layer_text(layer))]
    if len(parts) > 5 and len(set(parts[:-1])) == 1:
        parts = [f"{len(parts) - 1} layers of {parts[0]}", parts[-1]]
    sample, activation = "x".join(map(str, workload.sample)), workload.layers[0].activation
    return f"{sample}: {', '.join(parts)}; {activation}; batch {workload.batch}"


def sweep_case(name: str, drawn: Workload, dtype: str) -> Case:
    # A small batch is bound by the update of the weights, which costs about as much as 32 rows.
    cost = drawn.using(batch=max(drawn.batch, 32)).step_flops
    steps = min(max(int(EPOCH_FLOPS / cost), FEWEST_STEPS), MOST_STEPS)
    workload = drawn.using(rows=steps * drawn.batch, dtype=dtype)
    return Case(name, training(workload), 2, flops=workload.step_flops, about=describe(workload))


def tables(options: Options) -> Iterator[Table]:
    cases = [sweep_case(name, drawn, options.dtype) for name, drawn in draw(options.seed).items()]
    title = f"A training step of random networks in {options.dtype}, seed {options.seed}"
    yield Table(title, cases, mean_goal=4, turn=0.08, near_peak_suffices=True)
