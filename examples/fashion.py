"""Fashion-MNIST for the scripts beside this file: 70,000 pictures of clothes, in ten classes.

The data is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research (2017), under the
MIT licence: https://github.com/zalandoresearch/fashion-mnist
"""

import argparse
import gzip
import sys
import urllib.request
from pathlib import Path

import numpy as np

SOURCE = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
DEBIAN = Path("/usr/share/datasets/fashion-mnist")
CACHE = Path.home() / ".cache" / "fashion-mnist"


def folder_from_arguments(description: str | None) -> Path:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        default=DEBIAN if DEBIAN.is_dir() else CACHE,
        help="with the four .gz files; missing ones are downloaded into it (default: %(default)s)",
    )
    return parser.parse_args().folder


def load(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    """The uint8 images, of shape (n, 1, 28, 28), and the labels of the part "train" or "t10k"."""
    images = _read(folder / f"{part}-images-idx3-ubyte.gz", header_bytes=16)
    labels = _read(folder / f"{part}-labels-idx1-ubyte.gz", header_bytes=8)
    return images.reshape(len(labels), 1, 28, 28), labels


def _read(path: Path, header_bytes: int) -> np.ndarray:
    if not path.exists():
        print(f"Downloading {path.name} to {path.parent}", file=sys.stderr)
        path.parent.mkdir(parents=True, exist_ok=True)
        # Under another name first, so that a broken download is not taken for the file.
        draft = path.with_suffix(".partial")
        urllib.request.urlretrieve(SOURCE + path.name, draft)
        draft.replace(path)
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def report(net, folder: Path, seconds: float) -> None:
    """Print the network, its accuracy on the test set, and the time that its training took."""
    images, labels = load(folder, "t10k")
    accuracy = (net(images).argmax(axis=1) == labels).mean()
    print(net.summary())
    print(f"\nAccuracy on {len(labels):,} test images: {accuracy:.4f}")
    print(f"Compiled and trained in {seconds:.1f} s")
