"""What goes wrong with files. Light enough for `import canter`."""

from dataclasses import dataclass
from typing import Any, NoReturn


class ModelFileError(ValueError):
    """A file is no model, is damaged, or cannot be used here."""


@dataclass(frozen=True)
class Unsaved:
    """Stands for a Python function that a file could not hold, and asks for it when it is used."""

    what: str

    def __call__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise ValueError(
            f"{self.what} was a Python function, which a file cannot hold. Assign it again."
        )
