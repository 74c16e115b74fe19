"""Work that is written once, as a generator, and is done by a thread or by a task."""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any, TypeVar

from tine.engine.waiting import Waiting

T = TypeVar("T")
Work = Generator[Any, Any, T]  # It yields a `Waiting`, or what a driver's own work yields, and is sent the outcome.


def drive(work: Work[Any], native: Callable[[Any], Any] = lambda asked: asked) -> Any:
    """Do the work in this thread. `native` waits for what the driver's own part of it yields."""
    resume = partial(work.send, None)
    while True:
        try:
            asked = resume()
        except StopIteration as end:
            return end.value
        try:
            resume = partial(work.send, asked.block() if isinstance(asked, Waiting) else native(asked))
        except BaseException as error:
            resume = partial(work.throw, error)


async def adrive(work: Work[Any], native: Callable[[Any], Any] = lambda asked: asked) -> Any:
    resume = partial(work.send, None)
    while True:
        try:
            asked = resume()
        except StopIteration as end:
            return end.value
        try:
            resume = partial(work.send, await (asked if isinstance(asked, Waiting) else native(asked)))
        except BaseException as error:
            resume = partial(work.throw, error)
