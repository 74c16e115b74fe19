"""Gives each task, thread and pool job a lane, at the moment at which it is started."""

import sys
import threading
from contextlib import nullcontext
from contextvars import Context
from functools import partial
from itertools import takewhile
from typing import Any

from tine.capture import completion
from tine.capture.boundary import Boundary, Function, Patch
from tine.engine import lanes
from tine.engine.session import Session, current_recorded, current_unless_first_rules


def _in_new_lane(function: Function, named_after: Any, is_thread: bool = False) -> Function:
    parent, suppressed = lanes.current(), lanes.suppression()
    lane = parent and parent.spawn(named_after)
    if lane:
        lane.will_tell_its_end()

    def run(*arguments: Any, **options: Any) -> Any:
        with lanes.entered(lane, suppressed):
            try:
                return function(*arguments, **options)
            except Exception as error:
                if lane and is_thread and not lane.owner.closed:  # Nobody will catch it.
                    Session(lane).raised(error)
                raise
            finally:
                if lane:
                    lane.ended = True

    return run


def _start(original: Function) -> Function:
    def start(self: Any) -> Any:
        # A pool's worker belongs to no lane: each of its jobs brings one.
        if not sys._getframe(1).f_globals.get("__name__", "").startswith("concurrent."):
            self.run = _in_new_lane(self.run, getattr(self, "_target", None) or self, is_thread=True)
        return original(self)

    return start


def _is_context_run(function: Any) -> bool:
    return isinstance(getattr(function, "__self__", None), Context)


def _submit(original: Function) -> Function:
    def submit(self: Any, function: Function, /, *arguments: Any, **options: Any) -> Any:
        # asyncio.to_thread and others submit `context.run`, in which the submitter's lane would come back.
        call = partial(function, *arguments, **options)
        words = [call.func, *call.args]
        # Libraries nest those. The first rules looked through only one.
        depth = sum(1 for _ in takewhile(_is_context_run, words[:-1]))
        depth = min(depth, 1) if (session := current_recorded()) and session.has_first_rules else depth
        if depth:
            words[depth] = _in_new_lane(words[depth], words[depth])
            future = original(self, *words, **call.keywords)
        else:
            future = original(self, _in_new_lane(call, call))
        completion.started(future)
        return future

    return submit


def create_task(original: Function) -> Function:
    def in_new_lane(self: Any, coro: Any, **options: Any) -> Any:
        lane = (parent := lanes.current()) and parent.spawn(coro)
        task = original(self, coro, **options)
        if lane:
            lanes.name_task(task, lane)
            completion.started(task)
        return task

    return in_new_lane


def _spawn_in_trio(original: Function) -> Function:
    def spawn_impl(runner: Any, async_fn: Any, *arguments: Any, **options: Any) -> Any:
        """The task copies the context in which it is made."""
        session = current_recorded()
        if session is None or session.has_first_rules or options.get("system_task"):
            return original(runner, async_fn, *arguments, **options)
        with lanes.entered(session.lane.spawn(async_fn)):
            return original(runner, async_fn, *arguments, **options)

    return spawn_impl


def _run_in_anyio(original: Function) -> Function:
    async def run_sync(*arguments: Any, **options: Any) -> Any:
        # The job gets a copy of the task's context, and a task enters its own lane only when it is first asked for it.
        lanes.current()
        return await original(*arguments, **options)

    return run_sync


def _execute_in_aiosqlite(original: Function) -> Function:
    """One thread runs the statements of all tasks. Each belongs to the task that awaits it."""

    async def execute(connection: Any, function: Function, /, *arguments: Any, **options: Any) -> Any:
        session = current_unless_first_rules()

        def run() -> Any:
            with lanes.entered(session.lane) if session else nullcontext():
                return function(*arguments, **options)

        return await original(connection, run)

    return execute


BOUNDARIES = [
    Boundary("order", "anyio.to_thread", lambda module: [Patch(module, "run_sync", _run_in_anyio)]),
    Boundary("order", "aiosqlite.core", lambda module: [Patch(module.Connection, "_execute", _execute_in_aiosqlite)]),
    Boundary("order", "trio._core._run", lambda module: [Patch(module.Runner, "spawn_impl", _spawn_in_trio)]),
    Boundary("order", threading.__name__, lambda module: [Patch(module.Thread, "start", _start)]),
    Boundary("order", "asyncio.base_events", lambda module: [Patch(module.BaseEventLoop, "create_task", create_task)]),
    Boundary(
        "order", "concurrent.futures.thread", lambda module: [Patch(module.ThreadPoolExecutor, "submit", _submit)]
    ),
]
