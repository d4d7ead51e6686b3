"""Runs many slow calls in threads. A thread pool's futures cost more than a small file does."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

# Enough to hide a round trip of a few milliseconds, without overloading a file server.
THREADS = 32

TYPE_CHECKING = False  # read_ahead.py cannot wait for `typing` to load
if TYPE_CHECKING:
    from typing import Any, TypeVar

    Item = TypeVar("Item")
    Result = TypeVar("Result")


def in_parallel(
    work: Callable[[Item], Result], items: Sequence[Item], threads: int = THREADS
) -> list[Result]:
    """The results, in order. After an error no item is begun, and the first error is raised."""
    results: list[Any] = [None] * len(items)
    errors: list[BaseException] = []
    todo = enumerate(items)

    def run_items() -> None:
        try:
            for index, item in todo:
                if errors:
                    return
                results[index] = work(item)
        except BaseException as error:
            errors.append(error)

    started = []
    for _ in range(min(threads, len(items)) - 1):
        thread = threading.Thread(target=run_items, daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the user's limit on processes
            break
        started.append(thread)
    run_items()
    for thread in started:
        thread.join()
    if errors:
        raise errors[0]
    return results


def at_once(*works: Callable[[], None]) -> None:
    in_parallel(lambda work: work(), works)
