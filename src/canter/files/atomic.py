"""Writing a file whole or not at all."""

import os
import shutil
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

_DRAFT = ".canter-partial"
_ABANDONED_SECONDS = 3600
"""A draft that has not been written to for this long belongs to no running save."""


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    target = Path(path).resolve()
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise ValueError(f"{path} is a device or a pipe, which saving would replace with a file.")
    _sweep(target.parent, int(time.time() // _ABANDONED_SECONDS))
    draft = target.with_name(f".{target.name[:50]}.{os.urandom(4).hex()}{_DRAFT}")
    try:
        with draft.open("xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:  # it would name the draft, which the caller has never heard of
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None
    finally:
        with suppress(OSError):
            draft.unlink()
    _flush_folder(target.parent)


@lru_cache(maxsize=128)
def _sweep(folder: Path, period: int) -> None:
    """Delete the drafts of killed processes: once in a period, as a folder may be huge.

    No two saves share a draft, so one that is deleted too early can only make its own save fail.
    """
    with suppress(OSError):
        for draft in folder.glob(f".*{_DRAFT}"):
            with suppress(OSError):
                if time.time() - draft.lstat().st_mtime > _ABANDONED_SECONDS:
                    draft.unlink()


def _flush_folder(path: Path) -> None:
    with suppress(OSError):  # not every system can
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
