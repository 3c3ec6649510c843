"""The demo reaches its accuracy, and the Fashion-MNIST scripts run, on a few made-up images."""

import gzip
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_the_demo_reaches_its_accuracy(capsys):
    runpy.run_path(EXAMPLES / "digits.py")
    assert float(re.search(r"held-out images: (\S+)", capsys.readouterr().out)[1]) >= 0.96


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A folder that stands in for the server, with images whose brightness is their label."""
    folder, labels = tmp_path / "mirror", np.arange(80, dtype=np.uint8) % 2
    folder.mkdir()
    for part in ("train", "t10k"):
        images = bytes(16) + (labels * 200).repeat(28 * 28).tobytes()
        (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (folder / f"{part}-labels-idx1-ubyte.gz").write_bytes(
            gzip.compress(bytes([0] * 8 + [*labels]))
        )
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr("fashion.SOURCE", folder.as_uri() + "/")


@pytest.mark.usefixtures("mirror")
@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("fashion_*.py")), ids=lambda s: s.name)
def test_a_fashion_script_fetches_its_data_and_learns(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [script.name, "data"])
    runpy.run_path(script)
    assert "Accuracy on 80 test images: 1.0000" in capsys.readouterr().out
    assert len(list(Path("data").iterdir())) == 4
