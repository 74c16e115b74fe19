"""The order in which futures are found to be done. It depends on timing and on addresses, so it is recorded."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from tine.capture import sleeping
from tine.capture.boundary import Boundary, Function, Patch
from tine.engine import frames, lanes
from tine.engine.reads import Order
from tine.engine.session import current_recorded
from tine.engine.waiting import STALL_SECONDS

_TIMED_OUT = -1
_serials: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
_counter = count()


def started(future: Any) -> None:
    _serials[future] = next(_counter)


class _Ordered(set[Any]):
    """A set of futures that iterates in the order in which they were started, and not by address."""

    def __iter__(self) -> Iterator[Any]:
        return iter(_in_start_order(super().__iter__()))

    def pop(self) -> Any:
        self.remove(first := next(iter(self), None))
        return first


def _in_start_order(futures: Iterable[Any]) -> list[Any]:
    return sorted(dict.fromkeys(futures), key=lambda future: _serials.get(future, -1))


def timed(kind: str, real: Callable[[], Any], late: Any, catch_up: Callable[[], object]) -> Any:
    """Call `real`, which looks at something that may not be ready, and make it find what it found in the recording.

    `late` is what it returns or raises if the thing is not ready. `catch_up` waits for the thing a while.
    """
    session = current_recorded()
    if not (session and frames.caller() == frames.OWN):
        return real()
    order, raises = session.order(kind), isinstance(late, Exception)
    if (expected := order.expected()) == _TIMED_OUT:
        order.happened(_TIMED_OUT)
        if raises:
            raise late
        return late
    if expected is not None:
        catch_up()
    try:
        result = real()
    except Exception as error:
        order.happened(_TIMED_OUT if type(error) is type(late) else 0)
        raise
    order.happened(_TIMED_OUT if not raises and result is late else 0)
    return result


def _asking(wait: Function, original: Function) -> Function:
    def ask(future: Any, *arguments: Any, **options: Any) -> Any:
        real, is_done = partial(original, future, *arguments, **options), original.__name__ == "done"
        timeout = options.get("timeout", arguments[0] if arguments else None)
        if timeout is None and not is_done:
            return real()
        late = False if is_done else TimeoutError()
        return timed(f"future {original.__name__} {timeout}", real, late, partial(wait, [future], STALL_SECONDS))

    return ask


def _as_completed(original: Function, wait: Function) -> Function:
    def as_completed(fs: Iterable[Any], timeout: float | None = None) -> Iterator[Any]:
        if (session := current_recorded()) is None:
            yield from original(fs, timeout)
            return
        futures, order = _in_start_order(fs), session.order("as_completed")
        left, deadline = dict(enumerate(futures)), None if timeout is None else monotonic() + timeout
        places = {future: n for n, future in left.items()}
        rest: Iterator[Any] | None = None
        while left:
            n = None if rest else order.expected()
            if n == _TIMED_OUT and deadline is not None:
                order.happened(n)
                raise TimeoutError(f"{len(left)} (of {len(futures)}) futures unfinished")
            if n is None or n not in left or not _comes(wait, [left[n]], left.values()):
                rest = rest or original(list(left.values()), deadline and max(0, deadline - monotonic()))
                try:
                    n = places[next(rest)]
                except TimeoutError:
                    order.happened(_TIMED_OUT)
                    raise
            order.happened(n)
            yield left.pop(n)

    return as_completed


def _comes(wait: Function, expected: list[Any], others: Iterable[Any]) -> bool:
    """Wait for the expected futures, but not long after another is done: changed code may need that one first."""
    with lanes.suppress_capture():
        if not all(future.done() for future in expected):
            wait(list(others), return_when="FIRST_COMPLETED")
        return not wait(expected, STALL_SECONDS).not_done


def _chosen(futures: list[Any], mask: int | None) -> list[Any] | None:
    return None if mask is None or mask >> len(futures) else [f for n, f in enumerate(futures) if mask >> n & 1]


def _split(order: Order, futures: list[Any], done: Iterable[Any]) -> tuple[_Ordered, _Ordered]:
    finished = _Ordered(done)
    order.happened(sum(1 << n for n, future in enumerate(futures[:4096]) if future in finished))
    return finished, _Ordered(future for future in futures if future not in finished)


def _may_return(expected: list[Any], futures: list[Any], timeout: float | None, return_when: str) -> bool:
    """Return whether the code, as it is now, could have got this result."""
    return timeout is not None or len(expected) == len(futures) or (bool(expected) and return_when != "ALL_COMPLETED")


def _wait(original: Function) -> Function:
    def wait(fs: Iterable[Any], timeout: float | None = None, return_when: str = "ALL_COMPLETED") -> Any:
        if (session := current_recorded()) is None:
            return original(fs, timeout, return_when)
        futures, order = _in_start_order(fs), session.order("wait")
        done = _chosen(futures, order.expected())
        if done is None or not (_may_return(done, futures, timeout, return_when) and _comes(original, done, futures)):
            done = original(futures, timeout, return_when).done
        return type(original([]))(*_split(order, futures, done))

    return wait


def _wait_for_tasks(original: Function) -> Function:
    async def wait(fs: Any, *, timeout: float | None = None, return_when: str = "ALL_COMPLETED") -> Any:
        if not ((session := current_recorded()) and isinstance(fs, set | list | tuple)):
            return await original(fs, timeout=timeout, return_when=return_when)
        futures, order = _in_start_order(fs), session.order("wait")
        expected = _chosen(futures, order.expected())
        done, _ = await original(futures, timeout=timeout, return_when=return_when)
        if expected is not None and _may_return(expected, futures, timeout, return_when):
            late = (await original(expected, timeout=STALL_SECONDS))[1] if not done.issuperset(expected) else ()
            done = done if late else expected
        return _split(order, futures, done)

    return wait


def _wait_for(original: Function) -> Function:
    async def as_recorded(order: Order, fut: Any, timeout: float) -> Any:
        """A wait that ended in time gets longer, since a busy machine may replay more slowly than another recorded.

        Sleeps that add up to more than the time-out are too slow on any machine.
        """
        expected, outcome = order.expected(), 0
        try:
            with sleeping.tally() as slept:
                result = await original(fut, timeout + STALL_SECONDS if expected == 0 else timeout)
            if expected == _TIMED_OUT or (expected == 0 and max(slept.values(), default=0) > timeout):
                raise TimeoutError
        except TimeoutError:
            outcome = _TIMED_OUT
            raise
        finally:
            order.happened(outcome)
        return result

    def wait_for(fut: Any, timeout: float | None) -> Any:
        session = current_recorded()
        if not (session and timeout and frames.caller() == frames.OWN):
            return original(fut, timeout)
        return as_recorded(session.order(f"wait_for {timeout}"), fut, timeout)

    return wait_for


def _tasks_as_completed(original: Function) -> Function:
    def as_completed(fs: Any, *, timeout: float | None = None) -> Any:
        session = current_recorded()
        if session and lanes.running_task() and isinstance(fs, Iterable) and not hasattr(fs, "done"):
            return _Finishers(session.order("as_completed"), fs, timeout)
        return original(fs, timeout=timeout)

    return as_completed


class _Finishers:
    """Replaces the result of `asyncio.as_completed`, which would start coroutines in the order of their addresses."""

    def __init__(self, order: Order, awaitables: Iterable[Any], timeout: float | None) -> None:
        import asyncio

        self._order, self._steered, self._is_late = order, True, False
        self._left = dict(enumerate(map(asyncio.ensure_future, dict.fromkeys(awaitables))))
        self._unasked, self._turn = len(self._left), asyncio.Lock()
        self._done: asyncio.Queue[int] = asyncio.Queue()
        self._timer = None
        if timeout is not None and self._left:
            self._timer = asyncio.get_running_loop().call_later(timeout, self._done.put_nowait, _TIMED_OUT)
        for n, future in self._left.items():
            future.add_done_callback(partial(lambda n, _: self._done.put_nowait(n), n))

    def __iter__(self) -> "_Finishers":
        return self

    __aiter__ = __iter__

    def __next__(self) -> Any:
        async def result() -> Any:
            return (await self._take()).result()

        if not self._unasked:
            raise StopIteration
        self._unasked -= 1
        return result()

    async def __anext__(self) -> Any:
        if not self._unasked:
            raise StopAsyncIteration
        self._unasked -= 1
        return await self._take()

    async def _take(self) -> Any:
        async with self._turn:
            self._order.happened(n := await self._choose())
        if n == _TIMED_OUT:
            raise TimeoutError
        if len(self._left) == 1 and self._timer:
            self._timer.cancel()
        return self._left.pop(n)

    async def _choose(self) -> int:
        import asyncio

        expected = self._order.expected() if self._steered else None
        if expected == _TIMED_OUT and self._timer:
            return _TIMED_OUT
        if expected in self._left:
            # As in `_comes`, it gives up a while after another is done.
            with lanes.suppress_capture():
                if not (future := self._left[expected]).done():
                    limit = max(0, self._timer.when() - asyncio.get_running_loop().time()) if self._timer else None
                    await asyncio.wait(self._left.values(), timeout=limit, return_when="FIRST_COMPLETED")
                if future.done() or (await asyncio.wait([future], timeout=STALL_SECONDS))[0]:
                    return expected
            self._steered = False
        while not self._is_late and (n := await self._done.get()) not in self._left:
            self._is_late = n == _TIMED_OUT
        return _TIMED_OUT if self._is_late else n


def _thread_patches(futures: Any) -> list[Patch]:
    return [
        Patch(futures, "as_completed", partial(_as_completed, wait=futures.wait)),
        Patch(futures, "wait", _wait),
        *(Patch(futures.Future, name, partial(_asking, futures.wait)) for name in ("result", "exception", "done")),
    ]


def _task_patches(tasks: Any) -> list[Patch]:
    wraps = {"as_completed": _tasks_as_completed, "wait": _wait_for_tasks, "wait_for": _wait_for}
    return [Patch(tasks, name, wrap) for name, wrap in wraps.items()]


BOUNDARIES = [
    Boundary("order", "concurrent.futures._base", _thread_patches),
    Boundary("order", "asyncio.tasks", _task_patches),
]
