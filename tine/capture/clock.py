"""The wall clock, the time zone, and the timers with which code measures its work."""

import datetime
import os
import re
import sys
import time
from collections.abc import Callable, Container
from contextlib import suppress
from functools import cache, partial
from time import monotonic
from typing import Any

from tine.capture import hooks
from tine.capture.boundary import Boundary, Function, Patch, set_attribute, where_present
from tine.capture.reads import is_read_by_plumbing, read
from tine.engine import frames, lanes

_time_ns = time.time_ns
_skipped = 0.0  # The seconds of all waits that were skipped.
_TIMERS = ("monotonic", "perf_counter", "process_time")
_TIME_FUNCTIONS = ("time", "time_ns", "gmtime", "localtime", "ctime", "asctime", "strftime")
_MONOTONIC = ("monotonic", "monotonic_ns")
_DATE_METHODS = ((datetime.datetime, "now"), (datetime.datetime, "utcnow"), (datetime.date, "today"))
_MEASURES = re.compile(r"start|begin|end|elapsed|duration|latency|\bt[01]\b", re.IGNORECASE)
_WAITS = re.compile(r"[<>+]|timeout|deadline|expir|remaining|ttl|wait|sleep", re.IGNORECASE)
_FREEZEGUN_NAMES = {f"real_{name}" for name in (*_TIME_FUNCTIONS, *_MONOTONIC, "perf_counter", "perf_counter_ns")}


def timezone() -> str:
    """Return a value for TZ. `datetime.now()` in a prompt must read the same on a machine in another zone."""
    if "TZ" in os.environ:
        return os.environ["TZ"] or "UTC0"
    if zone := os.path.realpath("/etc/localtime").partition("zoneinfo/")[2]:
        return zone
    local = time.localtime()
    hours, minutes = divmod(abs(local.tm_gmtoff) // 60, 60)
    return f"<{local.tm_zone}>{'-' if local.tm_gmtoff > 0 else '+'}{hours}:{minutes:02}"


def timer() -> float:
    """Return what `time.monotonic` tells a library, whose deadlines must come as if no wait had been skipped."""
    return monotonic() + _skipped


def skip_to(moment: float) -> None:
    global _skipped
    _skipped = max(_skipped, moment - monotonic())


def turn_back(seconds: float) -> None:
    """Keep from libraries a time for which the whole process stood still."""
    global _skipped
    _skipped -= seconds


def _counter(kind: str, original: Function, nanoseconds: Callable[[], int], divisor: float = 0) -> Function:
    # A library times its work with `perf_counter`, and may store that. With the other timers it mostly waits.
    own_code_only = kind not in ("clock", "timer perf_counter")

    def counter() -> Any:
        is_plumbing = is_read_by_plumbing()
        value = None if is_plumbing else read(kind, nanoseconds, own_code_only)
        if value is None and kind == "timer monotonic" and not is_plumbing:
            frame = sys._getframe(1)
            if lanes.current() and _only_measures(frames.package_of(frame), frame.f_code.co_filename):
                value = read(f"{kind} of {frame.f_globals.get('__name__')}", nanoseconds)
        if value is None and _skipped and kind == "timer monotonic":
            return original() + (_skipped if divisor else int(_skipped * 1e9))
        if value is None:
            return original()
        return value / divisor if divisor else value

    return counter


@cache
def _only_measures(package: str, file: str) -> bool:
    """Return whether a library's module reads `monotonic` only as a stopwatch. A deadline must stay a real one."""
    if package in (frames.OWN, "tine") or package in sys.stdlib_module_names:
        return False
    with lanes.suppress_capture(), suppress(OSError), open(file, errors="replace") as source:
        lines = [line for line in source if re.search(r"\bmonotonic(_ns)?\(\)", line)]
        return bool(lines) and all(_MEASURES.search(line) and not _WAITS.search(line) for line in lines)
    return False


def _defaulting_to_now(original: Function) -> Function:
    return lambda seconds=None: original(time.time() if seconds is None else seconds)


def _date_method(name: str, original: Any) -> Any:
    def method(cls: Any, *arguments: Any, **options: Any) -> Any:
        is_valid = name == "now" or not (arguments or options)
        if not is_valid or (value := read("date", _time_ns)) is None:
            return original(cls, *arguments, **options)
        seconds = value // 1000 / 1e6  # A float still tells the microseconds apart.
        if not issubclass(cls, datetime.datetime):
            return cls.fromtimestamp(seconds)
        if name == "utcnow":
            return cls(*datetime.datetime.fromtimestamp(seconds, datetime.UTC).timetuple()[:6], value // 1000 % 10**6)
        return cls.fromtimestamp(seconds, *arguments, **options)

    method.__name__ = name
    return classmethod(method)


Functions = dict[tuple[Any, str], Any]


def _current() -> Functions:
    places = [*((time, name) for name in (*_TIME_FUNCTIONS, *_MONOTONIC)), *_DATE_METHODS]
    return {(owner, name): vars(owner)[name] for owner, name in places}


def _put(functions: Functions) -> None:
    for (owner, name), function in functions.items():
        set_attribute(owner, name, function)


_REAL = _current()
_ours: Functions = {}


def make_way_for_time_machine() -> None:
    """time-machine writes into the C functions that it finds, so it must find the real ones.

    A version that never undoes this cannot be patched. It keeps the real functions, or it would crash the process.
    """
    _ours.update(_current())
    hooks.before_import("_time_machine", partial(_put, _REAL))
    hooks.after_import("_time_machine", lambda module: _put(_ours if hasattr(module, "unpatch") else _REAL))


def _time_machine_patches(time_machine: Any) -> list[Patch]:
    def on_real_functions(original: Function, ours_afterwards: Container[str] | None) -> None:
        _put(_REAL)
        original()
        _put({place: ours for place, ours in _ours.items() if ours_afterwards is None or place[1] in ours_afterwards})

    # While the program travels in time, only its timers are recorded.
    return [
        Patch(time_machine, "patch", lambda original: partial(on_real_functions, original, _MONOTONIC)),
        Patch(time_machine, "unpatch", lambda original: partial(on_real_functions, original, None)),
    ]


def make_way_for_freezegun() -> None:
    """freezegun finds `from time import time` by the ids that it noted on import, which may be before the patch."""
    with suppress(KeyError, AttributeError):
        api = sys.modules["freezegun.api"]
        api._real_time_object_ids.update(id(value) for name, value in vars(api).items() if name in _FREEZEGUN_NAMES)
        api._GLOBAL_MODULES_CACHE.clear()


def _patches(time: Any) -> list[Patch]:
    patches = [
        Patch(time, "asctime", lambda original: lambda *when: original(*when or [time.localtime()])),
        Patch(time, "strftime", lambda original: lambda form, *when: original(form, *when or [time.localtime()])),
        *where_present(time, _defaulting_to_now, "gmtime", "localtime", "ctime"),
        # A subclass of datetime would miss earlier imports, and break libraries that check for the exact type.
        *(Patch(cls, name, partial(_date_method, name)) for cls, name in _DATE_METHODS),
    ]
    for name, kind in (("time", "clock"), *((each, f"timer {each}") for each in _TIMERS)):
        counter = partial(_counter, kind, nanoseconds=getattr(time, f"{name}_ns"))
        patches += Patch(time, name, partial(counter, divisor=1e9)), Patch(time, f"{name}_ns", counter)
    return patches


BOUNDARIES = [Boundary("clock", "time", _patches), Boundary("clock", "_time_machine", _time_machine_patches)]
