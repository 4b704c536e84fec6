"""Keeps a device busy with the next chunk while the last one's results are copied and stored."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")


def overlapped(
    answer: Callable[[int], Result], starts: Iterable[int], lanes: int
) -> Generator[Result, None, None]:
    """`map(answer, starts)`, with `lanes` calls under way. Closing it waits for those.

    The CUDA provider gives each of the runs that are under way a stream of its own.
    """
    if lanes == 1:
        yield from map(answer, starts)
        return
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(lanes) as pool:
        for start in starts:
            pending.append(pool.submit(answer, start))
            if len(pending) > lanes:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
