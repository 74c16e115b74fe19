"""What an engine is to do. The launcher writes it, and the program's process reads it."""

import os
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import field

from tine.objects.codec import Value
from tine.objects.ids import Id
from tine.objects.model import Declared
from tine.objects.reads import QueueName

LOOKED_AT = "looked-at"  # A template lists in this scratch file the real paths on which its state may rest.


class Worker(Value, frozen=True):
    """The place in a run of a worker process, or of one of its jobs."""

    lane: str
    tips: Sequence[Id]  # The latest steps that its starter had seen.
    first_process: int


class Handover(Value, frozen=True):
    """What a program that has made steps leaves to the one that takes its place through `exec`."""

    tips: Sequence[Id]
    unseen: int  # This many child processes and tools have run.
    secrets: int  # The descriptor of a file without a name, which holds those that it has learned.


class Debugging(Value, frozen=True):
    """Where a replay stops, and who looks at it there."""

    viewer: Literal["prompt", "editor", "variables"]
    at: int | None = None  # It stops before this step.
    at_failure: bool = False  # It stops at an uncaught exception and at a divergence.
    channel: int = 0  # The descriptor of a socket to the launcher.
    port: int = 0  # An editor connects to this.
    debugpy: str = ""  # The folder that holds the launcher's debugpy.
    breakpoints: Sequence[tuple[str, int, str | None]] = ()  # Each has a file, a line and a condition.


class Alike(Value, frozen=True):
    """What the runs that share a template have in common."""

    fields: Sequence[str]  # Their manifests agree in these.
    words: int  # If their commands differ, they do so after this many words.
    reads: Sequence[tuple[QueueName, int]]  # Each of these queues begins with so many equal values.
    other_files: Sequence[str]  # They do not begin with the same content under these names.


class Holding(Value, frozen=True):
    """Makes the process a template: it is held where the executions part, and each goes on in a copy of it."""

    channel: int  # The descriptor of a socket to the launcher.
    launcher: int
    alike: Alike | None  # Without it, the process is held at the fork point.


class Plan(Value, frozen=True):
    mode: Literal["record", "replay", "rerun", "resume"]
    store: str
    journal: str = ""
    scratch: str = ""  # A replay's file writes land in this folder.
    file: str | None = None  # The .tine file that holds the run, unless the store does.
    run: Id | None = None
    read_only: Sequence[str] = ()
    secrets: Sequence[str] = ()
    redact: Sequence[str] = ()  # A run that is played back brings its own rules.
    keep_code: bool = False
    declared: Declared | None = None
    volatile: Sequence[str] = ()
    allow_effects: Sequence[str] = ()
    stubs: dict[str, Any] = field(default_factory=dict)
    simulator: str | None = None  # This model answers the effects that have no answer of their own.
    retry: Sequence[int] = ()  # A resume performs these effects in doubt again.
    results: dict[int, Any] = field(default_factory=dict)  # For these, the user gave the result.
    max_cost: float | None = None
    timeout: float | None = None
    hash_seed: str | None = None  # PYTHONHASHSEED as the user had it, before the launcher set it.
    is_successor: bool = False  # The program has taken another's place through `exec`.
    handover: Handover | None = None
    worker: Worker | None = None
    debugging: Debugging | None = None
    template: Holding | None = None

    @property
    def overlay(self) -> str:
        """The folder that stands for `/` among a replay's changed files."""
        return os.path.join(os.path.realpath(self.scratch), "files")
