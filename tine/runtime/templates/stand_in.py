"""Lets the main thread be confined for a while, though the kernel never releases a task.

A template runs the program in the sandbox, and each copy needs a sandbox of its own, with a free thread beside it. So
the main thread hands its registers to a second task, and sleeps as the parent of `vfork` does. That task has the same
stack and thread-local storage, so to Python and to libc it is the same thread. Only it is confined. When it hands the
registers back and ends, the real one goes on from there.
"""

import ctypes
import os
import signal
import struct
import threading

# These are CLONE_VM, CLONE_FS, CLONE_FILES, CLONE_SIGHAND, CLONE_VFORK, CLONE_THREAD and CLONE_SYSVSEM.
_AS_A_THREAD_AND_WAIT = 0x100 | 0x200 | 0x400 | 0x800 | 0x4000 | 0x10000 | 0x40000
_EXIT_OF_A_TASK = {"x86_64": 60, "aarch64": 93}
_CONTEXT_BYTES, _STACK_BYTES = 1 << 13, 1 << 16

_libc = ctypes.PyDLL(None)  # Its calls keep the interpreter's lock, which so passes from one task to the other.
_getpid, _uname = os.getpid, os.uname


class StandIn:
    def __init__(self) -> None:
        self._program = ctypes.create_string_buffer(_CONTEXT_BYTES)
        self._buffers: list[ctypes.Array[ctypes.c_char]] = []  # A task that sleeps or ends still uses these.

    def enter(self) -> bool:
        """Go on in the second task. Return whether this machine can do that."""
        if not (_uname().machine in _EXIT_OF_A_TASK and struct.calcsize("P") == 8 and hasattr(_libc, "swapcontext")):
            return False
        top, program = (self._buffer(_STACK_BYTES) + _STACK_BYTES) & ~15, ctypes.addressof(self._program)
        self._switch("clone", _address("setcontext"), top, _AS_A_THREAD_AND_WAIT, program)
        return threading.get_native_id() != _getpid()

    def leave(self) -> None:
        """Go on in the real thread, which is not confined."""
        self._switch("syscall", _EXIT_OF_A_TASK[_uname().machine], 0)

    def _switch(self, function: str, *arguments: int) -> None:
        """Save the program's registers, and call a function on another stack. If that returns, the program goes on."""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # A sleeping task must take none.
        context = ctypes.c_void_p(self._buffer(_CONTEXT_BYTES))
        _libc.getcontext(context)
        # A context begins with its flags, the context that follows it, and its stack's address, flags and size.
        head = struct.pack("5Q", 0, ctypes.addressof(self._program), self._buffer(_STACK_BYTES), 0, _STACK_BYTES)
        ctypes.memmove(context, head, len(head))
        _libc.makecontext(context, getattr(_libc, function), len(arguments), *map(ctypes.c_void_p, arguments))
        _libc.swapcontext(self._program, context)
        note_task()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _buffer(self, size: int) -> int:
        self._buffers.append(ctypes.create_string_buffer(size))
        return ctypes.addressof(self._buffers[-1])


def note_task() -> None:
    """Tell `threading` which task of the kernel the main thread now is."""
    threading.main_thread()._native_id = threading.get_native_id()  # type: ignore[attr-defined]


def _address(function: str) -> int:
    return ctypes.cast(getattr(_libc, function), ctypes.c_void_p).value or 0
