"""Tell handwritten digits apart: 1,797 images of 8 × 8 pixels.

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine
Learning Repository), in the copy that comes with scikit-learn.
"""

import time

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import canter as ct

pixels, labels = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(pixels, labels, stratify=labels, random_state=0)

start = time.perf_counter()
net = ct.Network(
    ct.Standardize(mean=0, std=16),
    ct.Dense(64, 128, ct.relu),
    ct.Dropout(0.2),
    ct.Dense(128, 10),
    seed=0,
)
net.fit(x, y, loss=ct.cross_entropy, optimizer=ct.Adam(0.003), epochs=50)
accuracy = (net(x_test).argmax(axis=1) == y_test).mean()
seconds = time.perf_counter() - start

print(net.summary())
print(f"\nAccuracy on {len(y_test)} held-out images: {accuracy:.3f}")
print(f"Compiled, trained and tested in {seconds:.2f} s")
