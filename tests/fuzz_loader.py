"""Feeds `ct.load` damaged and forged files, under caps on processor time and memory.

`python tests/fuzz_loader.py COUNT [FIRST_SEED]`. A file must be refused with `ModelFileError`, or
give a network that can be shown, saved and loaded again. Every `CALLED_SHARE`-th of those is also
called and trained, which must work or raise a Python error about the mistake.
"""

import copy
import json
import random
import resource
import signal
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import every_layer
import numpy as np

import canter as ct
from canter.files import classes, container

MEMORY_BYTES = 1 << 30
"""Beyond what the process has when it starts."""
LOAD_SECONDS, CALL_SECONDS = 2, 30
CALLED_SHARE = 25

NUMBERS = [0, 1, 2, 3, -1, 7, 255, 4000, 10**6, 2**24, 2**31, 2**63, 10**30, -(2**63), 0.5, 1e308]
WORDS = ["", "same", "x", "He", "0.weight", "fields/0", "__class__", "_parameters", "é\0\n%s{}"]
TAGGED = [{"float": "nan"}, {"float": "inf"}, {"unsaved": "f"}, {"dtype": "int8"}, {"list": []}]
VALUES = [*NUMBERS, *WORDS, *TAGGED, *classes.LAYERS, None, True, False, [], {}, [[]], [1, 2]]


class TooSlow(BaseException):
    pass


def originals(folder):
    """The kept file, and one whose sizes no weights vouch for, each with data for it."""
    unsized = ct.Network(
        ct.Conv((2, 2), None, 2, padding=1, dilation=(1, 2)),
        ct.MaxPool((2, 2), padding=ct.KeepSize),
        ct.Reshape(-1),
        ct.Dense(None, 3, ct.elu(alpha=2), set_b=[1, 2, 3]),
    )
    stepped = ct.Network(ct.Dense(2, 3, ct.gelu), dtype=np.float64)
    velocity = {"0.weight": np.ones((3, 2)), "0.bias": np.ones(3)}
    stepped.step([[1, 2]], [0], loss=ct.cross_entropy, optimizer=ct.Momentum(velocity=velocity))
    unsized.save(folder / "unsized")
    stepped.save(folder / "stepped")
    return [
        (Path(__file__).parent / "kept" / "format-1.safetensors", every_layer.data()),
        (folder / "unsized", (np.ones((2, 1, 3, 3)), np.ones((2, 3)))),
        (folder / "stepped", (np.ones((2, 2)), [0, 1])),
    ]


def places(node):
    """Each (container, key) in a tree of JSON."""
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def change_record(draw, record):
    everywhere = list(places(record))
    numbers = [(node, key) for node, key in everywhere if type(node[key]) in (int, float)]
    (node, key), (other, other_key) = draw.choices(everywhere, k=2)
    match draw.randrange(7):
        case 0 | 1 if numbers:
            node, key = draw.choice(numbers)
            node[key] = draw.choice(NUMBERS)
        case 2:
            node[key] = copy.deepcopy(other[other_key])
        case 3:
            del node[key]
        case 4 if isinstance(node, list):
            node += copy.deepcopy(node[key : key + 1]) * draw.choice([1, 2, 100])
        case 4:
            node[draw.choice([*WORDS, str(other_key)])] = copy.deepcopy(node[key])
        case _:
            node[key] = copy.deepcopy(draw.choice(VALUES))


def change_tensors(draw, tensors):
    key = draw.choice([*tensors, "0.weight"])
    array = tensors.pop(key, np.ones(1))
    kinds = [array.T, array.ravel()[:0], array[None], np.full(array.shape, np.nan), array > 0]
    if draw.random() < 0.8:
        tensors[draw.choice([key, key, key + "x"])] = draw.choice(kinds)


def forged(draw, original):
    """With a valid checksum, so that the parser behind it is reached."""
    record, tensors = container.read(original)
    for _ in range(draw.choice([1, 1, 1, 2, 4])):
        change_record(draw, record) if draw.random() < 0.9 else change_tensors(draw, tensors)
    return container.serialize(json.loads(json.dumps(record)), tensors)


def damaged(draw, original):
    content = bytearray(original.read_bytes())
    for _ in range(draw.randint(1, 4)):
        start = draw.randrange(draw.choice([8, len(content) + 1]))
        length = draw.choice([1, 1, 2, 8, 500])
        digits = bytes(draw.choices(b'0123456789[]{}",:', k=length))
        piece = draw.choice([draw.randbytes(length), digits, b"", content[-length:]])
        content[start : start + draw.choice([length, length, 0])] = piece
    return damaged(draw, original) if content == original.read_bytes() else content


def outcome(path, data, called):
    signal.setitimer(signal.ITIMER_VIRTUAL, LOAD_SECONDS)
    try:
        net = ct.load(path)
    except ct.ModelFileError:
        return "refused"
    signal.setitimer(signal.ITIMER_VIRTUAL, CALL_SECONDS)
    net.save(path)
    assert repr(ct.load(path)) == repr(net)
    with suppress(ValueError, TypeError, ct.DivergenceError):
        net.summary()
        if called:
            net(data[0])
            net.step(*data, loss=None if net.optimizer else ct.mse)
            return "trained"
    return "loaded"


def set_caps():
    def too_slow(*_):
        raise TooSlow

    signal.signal(signal.SIGVTALRM, too_slow)
    with suppress(FileNotFoundError):  # only Linux tells the present size, and enforces the cap
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + MEMORY_BYTES,) * 2)


def fuzz(seeds, folder):
    sources, counts, path = originals(folder), Counter(), folder / "fuzzed"
    set_caps()
    for seed in seeds:
        draw = random.Random(seed)
        (original, data), make = draw.choice(sources), draw.choice([forged, forged, damaged])
        path.write_bytes(make(draw, original))
        try:
            result = outcome(path, data, called=seed % CALLED_SHARE == 0)
            assert make is forged or result == "refused"
        except (Exception, TooSlow) as error:
            result = "failed"
            print(f"seed {seed}: {error!r:.300}", flush=True)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        counts[f"{make.__name__}, {result}"] += 1
    return counts


if __name__ == "__main__":
    count, first = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
    with tempfile.TemporaryDirectory() as temporary:
        found = fuzz(range(first, first + count), Path(temporary))
    print(json.dumps(found, sort_keys=True))
    sys.exit(any("failed" in kind for kind in found))
