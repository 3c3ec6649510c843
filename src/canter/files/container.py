"""One safetensors file with one JSON entry, whose checksum is verified when it is read."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from canter.files.atomic import write_atomically
from canter.files.errors import ModelFileError
from canter.memory import Array

FORMAT = 1
MOST_HEADER_BYTES = 32 << 20
_ENTRY = "canter"


def _digest(text: str, tensors: dict[str, Array]) -> str:
    """Of the text as it stands, so that no change to it can hide in the way JSON is parsed."""
    digest = hashlib.sha256(text.encode())
    for key, array in sorted(tensors.items()):
        digest.update(f"\n{key} {array.dtype.name} {list(array.shape)}\n".encode())
        digest.update(np.asarray(array, array.dtype.newbyteorder("<"), "C").data)
    return digest.hexdigest()


def checksum(record: Any, tensors: dict[str, Array]) -> str:
    """Equal for equal content."""
    return _digest(json.dumps(record, sort_keys=True), tensors)


def serialize(record: Any, tensors: dict[str, Array]) -> bytes:
    # safetensors takes every array to be in C order, without asking.
    tensors = {key: np.asarray(array, order="C") for key, array in tensors.items()}
    entry = {"format": FORMAT, "checksum": "", "model": record}
    text = json.dumps(entry, allow_nan=False, separators=(",", ":"))
    text = text.replace('""', f'"{_digest(text, tensors)}"', 1)
    content: bytes = safetensors.numpy.save(tensors, {_ENTRY: text})
    _check_header(content, "This model cannot be saved")
    return content


def _check_header(start: bytes, problem: str) -> None:
    if int.from_bytes(start[:8], "little") > MOST_HEADER_BYTES:
        raise ModelFileError(f"{problem}: its header is longer than {MOST_HEADER_BYTES:,} bytes.")


def write(path: str | os.PathLike[str], record: Any, tensors: dict[str, Array]) -> None:
    write_atomically(path, serialize(record, tensors))


@contextmanager
def refusing(path: str | os.PathLike[str], problem: str = "is not a valid model") -> Iterator[None]:
    """Whatever is wrong with a file's content ends in one kind of error."""
    try:
        yield
    except (ModelFileError, MemoryError):
        raise
    except Exception as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise ModelFileError(f"{path} {problem}: {reason[:400].rstrip('.')}.") from error


def read(path: str | os.PathLike[str]) -> tuple[Any, dict[str, Array]]:
    problem = "is not a canter model file, or it is damaged"
    with open(path, "rb") as start:
        _check_header(start.read(8), f"{path} {problem}")
    with refusing(path, problem), safetensors.safe_open(path, "numpy") as file:
        text = (file.metadata() or {})[_ENTRY]
        entry = json.loads(text)
        _check_format(entry["format"], path)
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        if entry["checksum"] != _digest(text.replace(entry["checksum"], "", 1), tensors):
            raise ModelFileError(f"{path} is damaged: its checksum does not match its content.")
        return entry["model"], tensors


def _check_format(version: Any, path: str | os.PathLike[str]) -> None:
    if version != FORMAT:
        raise ModelFileError(
            f"{path} has format {version!r:.20}, and this canter reads format {FORMAT}. "
            "A newer canter may read it."
        )
