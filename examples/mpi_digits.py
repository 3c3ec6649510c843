"""Handwritten digits on several processes: mpiexec -n 2 python examples/mpi_digits.py

Needs canter[mpi], an MPI library, and scikit-learn for its copy of the UCI digits.
"""

from mpi4py import MPI
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import canter as ct

comm = MPI.COMM_WORLD
x, y = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(x / 16, y, stratify=y, random_state=0)
mine = slice(comm.rank, None, comm.size)  # with large data, each rank would read only its own

net = ct.Network(ct.Dense(64, 128, ct.relu), ct.Dropout(0.1), ct.Dense(128, 10), seed=0)
net.fit(
    x[mine],
    y[mine],
    loss=ct.cross_entropy,
    optimizer=ct.Adam(0.01),
    epochs=15,
    batch_size=64,  # on each rank
    comm=comm,
)

if comm.rank == 0:  # every rank has the same network
    accuracy = net.evaluate(x_test, y_test, metrics=["accuracy"])["accuracy"]
    print(f"{comm.size} ranks, held-out accuracy {accuracy:.3f}")
