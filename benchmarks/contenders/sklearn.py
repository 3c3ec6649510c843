"""scikit-learn's MLP on the described networks that it can express."""

import numpy as np
from sklearn.neural_network import MLPClassifier

from benchmarks.data import Data, synthetic
from benchmarks.task import Task
from benchmarks.workloads import LEARNING_RATE, Workload


def train(workload: Workload, activation: str, data: Data | None = None) -> Task:
    x, y = data or synthetic(workload)
    *hidden, classes = (layer.outputs for layer in workload.layers)
    model = MLPClassifier(
        hidden,
        activation,
        alpha=0,
        batch_size=workload.batch,
        learning_rate_init=LEARNING_RATE,
        max_iter=workload.epochs,
        n_iter_no_change=workload.epochs,
        random_state=0,
    )

    def run() -> list[float]:
        if workload.epochs > 1:
            return model.fit(x, y).loss_curve_
        # Only partial_fit keeps Adam's state from one call to the next.
        return [model.partial_fit(x, y, classes=np.arange(classes)).loss_]

    return Task(run, workload.steps, trains=True)
