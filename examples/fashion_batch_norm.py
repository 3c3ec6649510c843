"""Classify Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) with batch norm and dropout.

Saves its learning curves in the current folder, which needs matplotlib.
"""

import time

import fashion

import canter as ct

EPOCHS, BATCH, HELD_OUT = 14, 64, 0.05
PICTURE = "learning_curves.png"


def stage(inputs: int, outputs: int) -> list[ct.Layer]:
    """Two convolutions, then half the height and width."""
    return [
        ct.Conv((3, 3), inputs, outputs, padding=ct.KeepSize, set_b=None),
        ct.BatchNorm(outputs, ct.relu),
        ct.Conv((3, 3), outputs, outputs, padding=ct.KeepSize, set_b=None),
        ct.BatchNorm(outputs, ct.relu),
        ct.MaxPool((2, 2)),
        ct.Dropout(0.2),
    ]


folder = fashion.folder_from_arguments(__doc__)
images, labels = fashion.load(folder, "train")

start = time.perf_counter()
net = ct.Network(
    ct.Standardize(),
    *stage(1, 16),
    *stage(16, 48),
    ct.Flatten(),
    ct.Dense(None, 192, set_b=None),
    ct.BatchNorm(192, ct.relu),
    ct.Dropout(0.3),
    ct.Dense(192, 10),
    seed=0,
)
rate = ct.schedules.one_cycle(0.004, steps=int(EPOCHS * len(images) * (1 - HELD_OUT) / BATCH))
history = net.fit(
    images,
    labels,
    loss=ct.cross_entropy(label_smoothing=0.05),
    optimizer=ct.AdamW(rate, weight_decay=0.05),
    epochs=EPOCHS,
    batch_size=BATCH,
    validation=HELD_OUT,
    metrics=["accuracy"],
)
fashion.report(net, folder, time.perf_counter() - start)
print(f"Accuracy on the validation images: {history['val_accuracy'][-1]:.4f}")
history.plot().savefig(PICTURE)
print(f"Learning curves: {PICTURE}")
