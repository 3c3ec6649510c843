"""One safetensors file with one JSON entry: written whole or not at all, and checked when read."""

import hashlib
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from canter.memory import Array

FORMAT = 1
_ENTRY = "canter"


class ModelFileError(ValueError):
    """A file is no model, is damaged, or cannot be used here."""


def checksum(record: Any, tensors: dict[str, Array]) -> str:
    described = [[key, array.dtype.name, array.shape] for key, array in sorted(tensors.items())]
    digest = hashlib.sha256(json.dumps([record, described], sort_keys=True).encode())
    for key in sorted(tensors):
        digest.update(tensors[key].data)
    return digest.hexdigest()


def write(path: str | os.PathLike[str], record: Any, tensors: dict[str, Array]) -> None:
    # safetensors takes every array to be in C order, without asking.
    tensors = {key: np.asarray(array, order="C") for key, array in tensors.items()}
    entry = {"format": FORMAT, "checksum": checksum(record, tensors), "model": record}
    content = safetensors.numpy.save(tensors, {_ENTRY: json.dumps(entry, allow_nan=False)})
    write_atomically(path, content)


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name[:100]}.{os.urandom(4).hex()}.partial")
    try:
        with draft.open("xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    with suppress(OSError):  # not every system can flush a folder
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def read(path: str | os.PathLike[str]) -> tuple[Any, dict[str, Array]]:
    with open(path, "rb"):  # for the usual error if it is missing or a folder
        pass
    try:
        with safetensors.safe_open(path, "numpy") as file:
            entry = json.loads((file.metadata() or {})[_ENTRY])
            version, stated, record = entry["format"], entry["checksum"], entry["model"]
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise ModelFileError(
            f"{path} is not a canter model file, or it is damaged ({error})."
        ) from None
    if version != FORMAT:
        raise ModelFileError(
            f"{path} has format {version!r}, and this canter reads format {FORMAT}. A newer canter may read it."
        )
    if stated != checksum(record, tensors):
        raise ModelFileError(f"{path} is damaged: its checksum does not match its content.")
    return record, tensors
