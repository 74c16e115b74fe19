"""Follows `multiprocessing` and process pools into their workers.

A worker starts an engine of its own before it runs any of the program's code. Which worker takes a job is chance, so
each job has a lane of its own, which is named by the process that hands it out.
"""

import _thread
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace

from tine import sandbox
from tine.capture import completion
from tine.capture.boundary import Boundary, Function, Patch, install
from tine.capture.guard import Libraries
from tine.engine import lanes
from tine.engine.engine import Engine
from tine.engine.plan import Plan, Worker
from tine.engine.session import Session, current_unless_first_rules
from tine.objects.model import FIRST_RULES
from tine.runtime.planting import plant

_METHODS = (None, "fork", "spawn", "forkserver")
_LOKY = "joblib.externals.loky.backend"
_PLANTED = ("TINE_SESSION", "PYTHONPATH", "PYTHONHASHSEED")
_starting: ContextVar[Plan | None] = ContextVar("tine.starting", default=None)
_getpid, _sleep = os.getpid, time.sleep  # taken now, before any interceptor replaces them


def follow_workers(start_engine: Callable[[Plan], None], hash_seed: int | None) -> None:
    """`start_engine` covers a worker that was forked. One that is spawned finds its plan as any program does."""

    def of_processes(module: Any) -> list[Patch]:
        process = module.BaseProcess
        return [Patch(process, "start", _start), Patch(process, "_bootstrap", partial(_bootstrap, start_engine))]

    def of_pools(module: Any) -> list[Patch]:
        return [Patch(module.Pool, "apply_async", _apply), Patch(module.Pool, "_guarded_task_generation", _tasks)]

    patches: dict[str, Callable[[Any], list[Patch]]] = {
        "multiprocessing.process": of_processes,
        "multiprocessing.pool": of_pools,
        "multiprocessing.util": lambda module: [Patch(module, "spawnv_passfds", partial(_spawn, hash_seed))],
        "multiprocessing.context": lambda module: [Patch(module.ForkServerProcess, "_Popen", _without_a_server)],
        "multiprocessing.popen_fork": lambda module: [Patch(module.Popen, "_send_signal", _send_signal)],
        "concurrent.futures.process": lambda module: [Patch(module.ProcessPoolExecutor, "submit", _submit)],
        "joblib.parallel": lambda module: [Patch(module.Parallel, "__call__", _in_parallel)],
        "joblib._memmapping_reducer": lambda module: [Patch(module, "_get_temp_dir", _shared_folder)],
        f"{_LOKY}.fork_exec": lambda module: [Patch(module, "fork_exec", partial(_fork_exec, hash_seed))],
    }
    install(Boundary("process", module, each) for module, each in patches.items())


def end_with_parent(halt: Callable[[], object]) -> None:
    """A replay's first process may be stopped at any moment, and no worker must go on without it."""
    parent = os.getppid()

    def watch() -> None:
        with lanes.suppress_capture():
            while os.getppid() == parent:
                _sleep(0.05)
            halt()

    _thread.start_new_thread(watch, ())


@dataclass
class Job:
    """A function that a pool is to call in some worker."""

    function: Function
    place: Worker

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        engine = Engine.current()
        if engine is None or not engine.plan.worker:  # joblib may run it in the first process after all.
            return self.function(*arguments, **options)
        with lanes.entered(engine.begin_job(self.place)):
            try:
                return self.function(*arguments, **options)
            finally:
                with engine.locked():  # A pool ends its idle workers with a signal.
                    Session(engine.main).part(Libraries).close()
                    engine.recorder.flush()


def _place(function: Any) -> Worker | None:
    """Return the place of work that the calling lane hands to another process, or None if that is not followed."""
    lane = lanes.current()
    if lane is None:
        return None
    engine = Engine.of(lane)
    # Placeholders are numbered within one process, and a resume changes its files in mid-run.
    if engine.rules == FIRST_RULES or engine.plan.mode == "resume" or engine.credentials.redactor:
        return None
    if not (lane.is_recorded and engine.plan.scratch):
        return None
    engine.before_unshared("it starts a worker process")
    with engine.locked():
        engine.siblings.started_by(lane)
        spawned = lane.spawn(function)
    first = engine.plan.worker.first_process if engine.plan.worker else _getpid()
    return Worker(spawned.name + lanes.WORKER, sorted(spawned.tips), first) if spawned else None


def _is_standard(process: Any) -> bool:
    """Other libraries start their workers in ways that tine does not know, and it may not load in another Python."""
    if process._Popen.__module__ == f"{_LOKY}.process":
        return True
    method = sys.modules["multiprocessing"].get_start_method(allow_none=True)
    spawn = sys.modules.get("multiprocessing.spawn")
    is_this_python = spawn is None or os.fsdecode(spawn.get_executable()) == sys.executable
    return process._Popen.__module__ == "multiprocessing.context" and method in _METHODS and is_this_python


def _start(original: Function) -> Function:
    def start(process: Any) -> Any:
        engine = Engine.current()
        place = _place(getattr(process, "_target", None) or process) if _is_standard(process) else None
        if not (engine and place):
            return original(process)
        engine.gap("process", "what worker processes print, or leave unfinished", "return it from the job")
        plan = replace(engine.plan, worker=place, is_successor=False, handover=None, debugging=None)
        with engine.locked():
            engine.recorder.describe("unsettled", True, "it had worker processes")
            engine.recorder.flush()
        process._tine, token = (plan, engine.credentials.known), _starting.set(plan)
        try:
            with lanes.suppress_capture():
                # A rerun's worker confines itself, since it needs a free thread of its own.
                return sandbox.unconfined(partial(original, process))
        finally:
            _starting.reset(token)
            del process._tine

    return start


def _bootstrap(start_engine: Callable[[Plan], None], original: Function) -> Function:
    def bootstrap(process: Any, *arguments: Any, **options: Any) -> Any:
        if not hasattr(process, "_tine"):
            return original(process, *arguments, **options)
        plan, known = process._tine
        if _starting.get():  # It was forked.
            _starting.set(None)
            start_engine(plan)
        with lanes.entered(lanes.process_lane()):
            engine = Engine.current()
            assert engine
            engine.credentials.known.learn_from(known)
            return original(process, *arguments, **options)

    return bootstrap


def _planted(plan: Plan, hash_seed: int | None) -> dict[str, str]:
    """Return the variables through which a new Python finds a worker's plan."""
    own_seed = os.environ.get("PYTHONHASHSEED")
    environ = plant(replace(plan, hash_seed=own_seed), [], os.environ, None if own_seed else hash_seed)
    return {name: environ[name] for name in _PLANTED if name in environ}


def _fork_exec(hash_seed: int | None, original: Function) -> Function:
    def fork_exec(cmd: Any, keep_fds: Any, env: dict[str, str] | None = None) -> Any:
        plan = _starting.get()
        return original(cmd, keep_fds, (env or {}) | _planted(plan, hash_seed) if plan else env)

    return fork_exec


def _spawn(hash_seed: int | None, original: Function) -> Function:
    def spawnv_passfds(path: Any, args: list[Any], passfds: Any) -> Any:
        plan = _starting.get()
        if plan is None or "--multiprocessing-fork" not in args:
            return original(path, args, passfds)
        variables = [f"{name}={value}" for name, value in _planted(plan, hash_seed).items()]
        return original(b"/usr/bin/env", ["env", *variables, path, *args[1:]], passfds)

    return spawnv_passfds


def _without_a_server(original: Function) -> Function:
    def popen(process: Any) -> Any:
        """A fork server is reached through a socket, which the sandbox denies. Spawning gives the same fresh state."""
        spawn = sys.modules["multiprocessing.context"].SpawnProcess._Popen
        return (spawn if _starting.get() else original)(process)

    return popen


def _send_signal(original: Function) -> Function:
    def send_signal(popen: Any, number: int) -> Any:
        if (engine := Engine.current()) is None or not engine.siblings.exist:
            return original(popen, number)
        with lanes.suppress_capture():
            return sandbox.unconfined(partial(original, popen, number))

    return send_signal


def _as_job(function: Function) -> Function:
    place = _place(function)
    return Job(function, place) if place else function


def _submit(original: Function) -> Function:
    def submit(executor: Any, function: Function, /, *arguments: Any, **options: Any) -> Any:
        future = original(executor, _as_job(function), *arguments, **options)
        completion.started(future)
        return future

    return submit


def _has_processes(pool: Any) -> bool:
    return not isinstance(pool, sys.modules["multiprocessing.pool"].ThreadPool)


def _apply(original: Function) -> Function:
    def apply_async(pool: Any, func: Function, *arguments: Any, **options: Any) -> Any:
        return original(pool, _as_job(func) if _has_processes(pool) else func, *arguments, **options)

    return apply_async


def _tasks(original: Function) -> Function:
    def guarded_task_generation(pool: Any, result_job: int, func: Function, iterable: Any) -> Iterator[Any]:
        """The tasks are drawn later and on another thread, so their names are settled here."""
        place = _place(func) if _has_processes(pool) else None
        tasks: Iterator[Any] = original(pool, result_job, func, iterable)
        if place is None:
            return tasks
        return ((job, n, _nth_job(function, place, n), *rest) for job, n, function, *rest in tasks)

    return guarded_task_generation


def _in_parallel(original: Function) -> Function:
    def call(parallel: Any, iterable: Any) -> Any:
        """joblib batches its tasks by how long they take, so each task is a job."""
        has_processes = type(parallel._backend).__name__ == "LokyBackend" and parallel.n_jobs not in (None, 1)
        if not (has_processes and (place := _place(parallel))):
            return original(parallel, iterable)
        jobs = ((_nth_job(function, place, n), *rest) for n, (function, *rest) in enumerate(iterable))
        return original(parallel, list(jobs) if hasattr(iterable, "__len__") else jobs)

    return call


def _shared_folder(original: Function) -> Function:
    def get_temp_dir(*arguments: Any, **options: Any) -> Any:
        """joblib passes large arrays through files here. A helper process that tine does not follow deletes them."""
        folder, *rest = original(*arguments, **options)
        if session := current_unless_first_rules():
            with session.locked():
                session.files.add_scratch(folder, is_new=True)
                folder = session.files.for_reading(folder)
        return folder, *rest

    return get_temp_dir


def _nth_job(function: Function, place: Worker, n: int) -> Job:
    return Job(function, replace(place, lane=f"{place.lane.removesuffix(lanes.WORKER)}.{n}{lanes.WORKER}"))
