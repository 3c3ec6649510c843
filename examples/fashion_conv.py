"""Classify Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) with two convolutions.

The uint8 images are read as they are: Standardize converts each batch on its way in.
"""

import time

import fashion

import canter as ct

EPOCHS, BATCH = 8, 64

folder = fashion.folder_from_arguments(__doc__)
images, labels = fashion.load(folder, "train")

start = time.perf_counter()
net = ct.Network(
    ct.Standardize(),
    ct.Conv((3, 3), 1, 16, ct.relu, padding=ct.KeepSize),
    ct.MaxPool((2, 2)),
    ct.Conv((3, 3), 16, 32, ct.relu, padding=ct.KeepSize),
    ct.MaxPool((2, 2)),
    ct.Flatten(),
    ct.Dense(None, 128, ct.relu),
    ct.Dropout(0.25),
    ct.Dense(128, 10),
    seed=0,
)
rate = ct.schedules.one_cycle(0.003, steps=EPOCHS * len(images) // BATCH)
net.fit(
    images, labels, loss=ct.cross_entropy, optimizer=ct.Adam(rate), epochs=EPOCHS, batch_size=BATCH
)
fashion.report(net, folder, time.perf_counter() - start)
