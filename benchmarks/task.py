"""What a contender hands over to be measured."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass
class Task:
    """A call that is ready to be made any number of times."""

    run: Callable[[], Any]
    steps: int = 1  # its time is divided by this
    trains: bool = False  # then `run` returns the loss of each epoch
    data_bytes: int = 0
