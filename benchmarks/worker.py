"""A contender's process: it builds the tasks that it is sent, and measures them on request."""

import os
import pickle
import sys
import time
import traceback
from importlib import import_module
from typing import Any

from benchmarks.gauges import Gauges


class Server:
    def __init__(self) -> None:
        self.tasks: dict[int, Gauges] = {}

    def build(self, key: int, task: str, arguments: dict[str, Any]) -> None:
        module, function = task.rsplit(".", 1)
        self.tasks[key] = Gauges(getattr(import_module(module), function)(**arguments))

    def read(self, key: int, gauge: str, *arguments: float) -> tuple[float, list[float]]:
        gauges = self.tasks[key]
        return getattr(gauges, gauge)(*arguments), gauges.losses

    def settle(self) -> None:
        """Waits until no thread here spins, since that would slow the next contender."""
        pause = 0.005
        for _ in range(200):
            before = time.process_time()
            time.sleep(pause)
            if time.process_time() - before < pause / 10:
                return

    def clear(self) -> None:
        self.tasks.clear()


def serve() -> None:
    # What the libraries print must stay out of the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    server = Server()
    while sys.stdin.buffer.peek():
        try:
            method, *arguments = pickle.load(sys.stdin.buffer)
            reply = getattr(server, method)(*arguments), None
        except Exception:
            reply = None, traceback.format_exc()
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    # XLA sizes its thread pools by the affinity, which threads inherit: so this comes first.
    if sys.argv[1:] == ["1"] and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    serve()
