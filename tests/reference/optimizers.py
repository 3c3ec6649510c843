"""Each rule gives one parameter's change, and keeps its state in `memory`, which starts at 0."""

import numpy as np


def descent(optimizer, lr, weight, gradient, memory):
    return -lr * gradient


def momentum(optimizer, lr, weight, gradient, memory):
    memory["velocity"] = optimizer.alpha * memory["velocity"] - lr * gradient
    ahead = optimizer.alpha * memory["velocity"] - lr * gradient
    return ahead if optimizer.nesterov else memory["velocity"]


def adagrad(optimizer, lr, weight, gradient, memory):
    memory["squares"] += gradient**2
    return -lr * gradient / (np.sqrt(memory["squares"]) + optimizer.eps)


def rmsprop(optimizer, lr, weight, gradient, memory):
    memory["square"] = optimizer.alpha * memory["square"] + (1 - optimizer.alpha) * gradient**2
    return -lr * gradient / (np.sqrt(memory["square"]) + optimizer.eps)


def adam(optimizer, lr, weight, gradient, memory):
    first, second = optimizer.betas
    memory["steps"] += 1
    memory["mean"] = first * memory["mean"] + (1 - first) * gradient
    memory["square"] = second * memory["square"] + (1 - second) * gradient**2
    mean = memory["mean"] / (1 - first ** memory["steps"])
    square = memory["square"] / (1 - second ** memory["steps"])
    return -lr * mean / (np.sqrt(square) + optimizer.eps)


def adamw(optimizer, lr, weight, gradient, memory):
    return adam(optimizer, lr, weight, gradient, memory) - lr * optimizer.weight_decay * weight


RULES = {
    "Descent": descent,
    "Momentum": momentum,
    "AdaGrad": adagrad,
    "RMSProp": rmsprop,
    "Adam": adam,
    "AdamW": adamw,
}


def updated(optimizer, step, weights, gradients, memories):
    """The list of new weights."""
    lr = optimizer.lr(step) if callable(optimizer.lr) else optimizer.lr
    if optimizer.clip_norm is not None:
        norm = np.sqrt(sum((gradient**2).sum() for gradient in gradients))
        gradients = [g * min(optimizer.clip_norm / (norm + 1e-6), 1) for g in gradients]
    rule = RULES[type(optimizer).__name__]
    decay = 0 if rule is adamw else optimizer.weight_decay
    return [
        weight + rule(optimizer, lr, weight, gradient + decay * weight, memory)
        for weight, gradient, memory in zip(weights, gradients, memories)
    ]
