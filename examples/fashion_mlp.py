"""Classify Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) with two hidden layers."""

import time

import fashion

import canter as ct

EPOCHS, BATCH = 10, 128

folder = fashion.folder_from_arguments(__doc__)
images, labels = fashion.load(folder, "train")

start = time.perf_counter()
net = ct.Network(
    ct.Standardize(),
    ct.Flatten(),
    ct.Dense(784, 256, ct.relu),
    ct.Dense(256, 128, ct.relu),
    ct.Dense(128, 10),
    seed=0,
)
rate = ct.schedules.cosine(0.001, steps=EPOCHS * len(images) // BATCH)
net.fit(
    images, labels, loss=ct.cross_entropy, optimizer=ct.Adam(rate), epochs=EPOCHS, batch_size=BATCH
)
fashion.report(net, folder, time.perf_counter() - start)
