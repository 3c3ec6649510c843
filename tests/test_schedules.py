"""Learning rates that follow the step number."""

import pickle

import numpy as np
import pytest

import canter as ct
from canter import schedules

# An example of each, and its rates at the steps 0, 2, 4 and 9.
EXAMPLES = {
    "cosine": (schedules.cosine(1, 4, final=0.2), [1, 0.6, 0.2, 0.2]),
    "step": (schedules.step(1, 3, gamma=0.5), [1, 1, 0.5, 0.125]),
    "exponential": (schedules.exponential(2, 0.5), [2, 0.5, 0.125, 2**-8]),
    "one_cycle": (schedules.one_cycle(1, 10, rise=0.5), [0.04, 0.52, 1, 4e-6]),
    "warmup": (schedules.warmup(schedules.exponential(1, 0.5), 4), [0.25, 0.75, 1, 2**-5]),
}


def rates_in_training(lr, calls):
    """Each step moves the one weight by its rate. `calls` has the epochs of each `fit`."""
    net, seen = ct.Network(ct.Dense(1, 1, set_w=[[0]], set_b=None), dtype=np.float64), [0]
    optimizer, loss = ct.Descent(lr), ct.loss(lambda output, target: target - output)
    for epochs in calls:
        net.fit([1, 1], [0, 0], loss=loss, optimizer=optimizer, epochs=epochs, batch_size=1)
        seen.append(net[0].weight.item())
    return np.diff(seen), net


@pytest.mark.parametrize("name", schedules.SCHEDULES)
def test_values_alone_in_training_and_after_saving(name, tmp_path):
    schedule, wanted = EXAMPLES[name]
    np.testing.assert_allclose([schedule(step) for step in (0, 2, 4, 9)], wanted, rtol=1e-12)
    moved, net = rates_in_training(schedule, [1, 4])
    each = schedule(np.arange(10))
    np.testing.assert_allclose(moved, [each[:2].sum(), each[2:].sum()], rtol=1e-12)
    net.save(tmp_path / "model")
    assert ct.load(tmp_path / "model").optimizer.lr == schedule
    assert pickle.loads(pickle.dumps(net)).optimizer.lr == schedule


@pytest.mark.parametrize(
    ("schedule", "theirs", "settings"),
    [
        (schedules.cosine(0.5, 50, 0.01), "CosineAnnealingLR", {"T_max": 50, "eta_min": 0.01}),
        (schedules.step(0.5, 7), "StepLR", {"step_size": 7}),
        (schedules.exponential(0.5, 0.9), "ExponentialLR", {"gamma": 0.9}),
        (schedules.one_cycle(0.5, 51), "OneCycleLR", {"max_lr": 0.5, "total_steps": 51}),
        (schedules.warmup(0.5, 10), "LinearLR", {"start_factor": 0.1, "total_iters": 9}),
    ],
)
def test_agrees_with_pytorch(schedule, theirs, settings):
    torch = pytest.importorskip("torch")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    scheduler = getattr(torch.optim.lr_scheduler, theirs)(optimizer, **settings)
    for step in range(50):
        assert schedule(step) == pytest.approx(scheduler.get_last_lr()[0], rel=1e-10)
        optimizer.step()
        scheduler.step()


def test_any_function_is_asked_for_whole_steps_from_zero():
    rates = [1, 2, 4, 8, 16, 32]
    assert rates_in_training(rates.__getitem__, [1, 2])[0].tolist() == [3, 60]
    assert rates_in_training(schedules.warmup(rates.__getitem__, 2), [2])[0].tolist() == [4.5]


@pytest.mark.parametrize("rate", [-1, np.nan, np.inf])
def test_a_function_that_gives_no_rate_is_refused(rate):
    with pytest.raises(ValueError, match="learning rate must be finite"):
        rates_in_training(lambda step: rate, [1])


@pytest.mark.parametrize("steps", [1, 2, 3, 4])
def test_a_very_short_cycle_stays_in_range(steps):
    rates = schedules.one_cycle(1, steps)(np.arange(6))
    assert ((rates > 0) & (rates <= 1)).all()


@pytest.mark.parametrize(
    ("mistake", "name"),
    [
        (lambda: schedules.cosine(-1, 10), "lr"),
        (lambda: schedules.cosine(schedules.warmup(1, 2), 10), "lr"),
        (lambda: schedules.cosine(1, 0), "steps"),
        (lambda: schedules.step(1, 2.5), "every"),
        (lambda: schedules.exponential(1, -0.5), "gamma"),
        (lambda: schedules.one_cycle(1, 10, rise=2), "rise"),
        (lambda: schedules.one_cycle(1, 10, start_divisor=0), "start_divisor"),
    ],
)
def test_bad_settings_are_named(mistake, name):
    with pytest.raises((TypeError, ValueError), match=f"{name} must be"):
        mistake()
