"""Many slow calls at once. A pool's futures would cost more than a small file does."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

# Enough to hide a round trip of a few milliseconds, and few enough to be polite to a server.
THREADS = 32

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_parallel(
    work: Callable[[Item], Result], items: Sequence[Item], threads: int = THREADS
) -> list[Result]:
    """The results, in order. After an error no item is begun, and the first error is raised."""
    results: list[Any] = [None] * len(items)
    errors: list[BaseException] = []
    todo = enumerate(items)

    def take_turns() -> None:
        try:
            for index, item in todo:
                if errors:
                    return
                results[index] = work(item)
        except BaseException as error:
            errors.append(error)

    helpers = []
    for _ in range(min(threads, len(items)) - 1):
        helper = threading.Thread(target=take_turns, daemon=True)
        try:
            helper.start()
        except RuntimeError:  # the user's limit on processes
            break
        helpers.append(helper)
    take_turns()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return results
