"""The processes that train one network together. Most often there is only this one."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar

from canter.runtime.program import Join

if TYPE_CHECKING:
    from canter.network import Network

T = TypeVar("T")


class Company:
    """One process alone. With more, all of them must make the same calls in the same order."""

    rank, size = 0, 1
    join: Join | None = None
    """Gives programs the kernels for their sums over the batch."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        """An error that leaves the block is raised in the other processes too."""

    def gather(self, value: T) -> list[T]:
        """Everyone's value, in the order of the ranks."""
        return [value]

    def from_first(self, make: Callable[[], T]) -> T:
        """What `make` gives in the first process, which alone calls it."""
        return make()

    def agree(self, facts: Callable[[], Mapping[str, Any]]) -> None:
        """Raise unless these are the same everywhere."""

    def share_state(self, network: "Network") -> None:
        """Take the first process's weights, optimizer state and standing."""


ALONE = Company()


def company_of(comm: Any) -> Company:
    if comm is None:
        return ALONE
    from canter.interop.mpi import company

    return company(comm)
