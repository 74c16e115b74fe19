"""Rules of the code that import-linter, mypy and ruff do not hold."""

import ast
import graphlib
import inspect
import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import grimp

import tine
import tine.plugins

PACKAGE = Path(tine.__file__).parent


def test_no_import_circle():
    """Imports inside functions and behind TYPE_CHECKING count. The top module only lists the public names."""
    graph = grimp.build_graph("tine", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules - {"tine"}}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 200


def test_interceptors_reach_no_mode_through_a_session():
    hidden = {"_engine", "plan", "playback", "matcher", "recorder", "is_live", "is_strict"}
    files = list(PACKAGE.glob("capture/**/*.py"))
    used = {getattr(node, "attr", None) for file in files for node in ast.walk(ast.parse(file.read_text()))}
    assert "begin_http" in used and not used & hidden


def test_every_public_name_has_a_docstring():
    names = {name: getattr(module, name) for module in (tine, tine.plugins) for name in module.__all__}
    del names["__version__"]
    for name, cls in list(names.items()):
        for base in getattr(cls, "__mro__", ()):
            if base.__module__.startswith("tine."):
                members = {f"{name}.{key}": getattr(cls, key, None) for key in vars(base) if not key.startswith("_")}
                names |= {key: it for key, it in members.items() if inspect.isroutine(it) or isinstance(it, property)}
    # A dataclass with no docstring gets its signature as one.
    assert [name for name, it in names.items() if not it.__doc__ or it.__doc__.startswith(f"{name}(")] == []


TYPED = """
import tine

@{decorator}
def pay(order: str, *, cents: int = 0) -> list[int]:
    return [cents]

@{decorator}
async def find(order: str) -> bool:
    return True

reveal_type(pay)
reveal_type(find)
"""
DECORATORS = [
    "tine.tool",
    "tine.tool(name='x')",
    "tine.retrieval",
    "tine.retrieval()",
    "tine.entry",
    "tine.entry(app='x')",
]


def test_decorators_keep_the_signature(tmp_path, monkeypatch):
    monkeypatch.setenv("TINE_DISABLE", "1")
    for n, decorator in enumerate(DECORATORS):
        source, names = TYPED.format(decorator=decorator), {"reveal_type": id}
        (tmp_path / f"agent{n}.py").write_text(source)
        exec(source, names)
        assert str(inspect.signature(names["pay"])) == "(order: str, *, cents: int = 0) -> list[int]"
        assert inspect.iscoroutinefunction(names["find"]) and names["pay"].__name__ == "pay"
    check = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", *map(str, tmp_path.glob("*.py"))]
    done = subprocess.run(check, cwd=PACKAGE.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert done.stdout.replace("builtins.", "").count("def (order: str, *, cents: int =) -> list[int]") == len(
        DECORATORS
    )
    assert done.stdout.replace("builtins.", "").count("Coroutine[Any, Any, bool]") == len(DECORATORS)


def test_every_name_can_be_read_without_the_serve_extra():
    code = """
import sys
sys.modules.update(fastapi=None, starlette=None, uvicorn=None)
import inspect, tine
assert {name for name, _ in inspect.getmembers(tine)} == set(tine.__all__)
tine.serve(None)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "InputError: the server needs the serve extra" in done.stderr.splitlines()[-1] and "refuse" in done.stderr


def test_a_program_that_uses_tine_still_runs_on_windows():
    """Only the platform's name and its missing modules are simulated."""
    code = """
import sys, click, pytest
sys.platform = "win32"
sys.modules.update(fcntl=None, resource=None, termios=None)
import tine, tine.cli, tine.pytest_plugin
@tine.entry(app="shop")
@tine.tool
def pay(cents): return tine.state("cents", cents), tine.outcome("paid"), cents
with tine.record(): print(pay(5))
tine.open()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "(None, None, 5)\n" and "does not record on Windows" in done.stderr
    assert done.stderr.splitlines()[-1].startswith("tine.errors.InputError: tine does not run on Windows")


# Python's own modules look at the platform as they load, so those that would then fail are loaded first.
AS_ON_MACOS = """
import asyncio, ctypes, ctypes.util, fcntl, os, resource, select, signal, socket, sys, sysconfig, time, urllib.request, uuid
import multiprocessing.util, selectors, shutil, subprocess, zoneinfo
del selectors.EpollSelector
selectors.DefaultSelector, shutil._copyxattr = selectors.PollSelector, lambda *_, **__: None
sysconfig.get_config_vars()
for module, names in {
    os: "O_PATH O_TMPFILE O_DIRECT O_NOATIME eventfd fdatasync getrandom getxattr listxattr setxattr memfd_create "
    "pidfd_open pipe2 posix_fadvise posix_fallocate sched_getaffinity splice copy_file_range getresuid unshare waitid",
    fcntl: "F_GETPIPE_SZ F_SETPIPE_SZ F_OFD_SETLK F_SETLEASE",
    resource: "prlimit",
    select: "epoll",
    signal: "SIGRTMIN SIGRTMAX SIGPWR sigtimedwait sigwaitinfo pidfd_send_signal",
    socket: "AF_NETLINK SOCK_CLOEXEC SOCK_NONBLOCK SO_PEERCRED SO_DOMAIN MSG_MORE MSG_FASTOPEN TCP_CORK",
    time: "CLOCK_BOOTTIME CLOCK_TAI",
}.items():
    for name in names.split():
        vars(module).pop(name, None)
find = ctypes.CDLL.__getitem__
def without_linux(library, name):
    if name in "prctl tgkill clone unshare fanotify_init fanotify_mark name_to_handle_at".split():
        raise AttributeError(name)
    return find(library, name)
ctypes.CDLL.__getitem__ = without_linux
sys.platform = "darwin"
"""


def test_every_module_loads_without_what_only_linux_has():
    code = """
import importlib, pkgutil, tine
for module in pkgutil.walk_packages(tine.__path__, "tine."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
"""
    done = subprocess.run([sys.executable, "-c", AS_ON_MACOS + code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_run_is_recorded_and_replayed_without_what_only_linux_has(project, monkeypatch):
    """Python runs a `.pth` file before tine starts in it. /proc cannot be hidden, since nothing here takes its place."""
    venv.create(other := project.folder.with_name("macos"), symlinks=True)
    [packages] = other.glob("lib/*/site-packages")
    (packages / "as_on_macos.py").write_text(AS_ON_MACOS)
    (packages / "first.pth").write_text(f"import as_on_macos, site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    monkeypatch.setenv("PATH", f"{other}/bin{os.pathsep}{os.environ['PATH']}")
    project.write("""
        import subprocess
        with open("answer.txt", "w") as file: file.write(ask(sys.platform))
        print(subprocess.check_output(["cat", "answer.txt"]))
    """)
    command = ["python", "-m", "tine"]
    subprocess.run([*command, "record", "--", "python", "agent.py"], check=True)
    assert b"darwin" in project.stage.hits[0].body
    replay = json.loads(subprocess.check_output([*command, "check", "--json"]))
    assert (replay["verdict"], replay["enforcement"]) == ("exact", "in-process")
