"""One run in progress. The engine asks the matcher about each call, and carries the decision out."""

import os
import re
import threading
import traceback  # Importing it during a Ctrl-C would make Python forget to exit by the signal.
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn, Protocol, TypeVar, cast

from msgspec import structs, to_builtins

from tine import entry_points
from tine.engine import frames, lanes, moved_folders, redaction, stubs, telemetry
from tine.engine.aws import signed_again
from tine.engine.background import Background
from tine.engine.budget import Budget, usage_near
from tine.engine.call import Call, Reply, http_call
from tine.engine.events import (
    Continued,
    Done,
    Doubted,
    Edited,
    Loosened,
    Missed,
    Raised,
    Stopped,
    Suspended,
    Uncompared,
    Verdict,
    refusal,
)
from tine.engine.exchange import Live, Rehearsal, Served, Unrecorded
from tine.engine.failures import message_of, type_name
from tine.engine.host import environment
from tine.engine.lanes import Lane
from tine.engine.loose_keys import as_text
from tine.engine.matcher import Action, Keep, Query, Rehearse, Reuse, Simulate, Stop, WaitFor
from tine.engine.ordering import Sequencer
from tine.engine.plan import Plan, Worker
from tine.engine.playback import Playback
from tine.engine.reads import MAX_QUEUE, RecordedReads
from tine.engine.recorder import Recorder, Write
from tine.engine.repairs import Repairs
from tine.engine.siblings import PATIENCE_SECONDS, Siblings
from tine.engine.sleeps import Sleeps
from tine.engine.surroundings import FOLDER, Surroundings
from tine.engine.translated import TranslatedCall
from tine.engine.waiting import Wait, Waiting, until
from tine.errors import Paused, RefusedError, TineError
from tine.objects.codec import encode, escape_surrogates
from tine.objects.exchange import Failure, Request, Response, header
from tine.objects.ids import Id, blob_id, object_id
from tine.objects.model import CANCELLED, CURRENT_RULES, FIRST_RULES, UNKNOWN_MODEL, Declared, Gap, Note, Step
from tine.objects.prefix_cache import PrefixCache
from tine.objects.reads import QueueName, decode_reads
from tine.privacy.credentials import PLACEHOLDER
from tine.privacy.rules import credentials_under
from tine.store.journal import Journal
from tine.store.notes import notes_of
from tine.store.pack import Pack
from tine.store.store import Store

T = TypeVar("T")

WRAP_IT = "wrap this in @tine.tool"
_ID = re.compile(r"[\da-f-]{32,}")
_READS = {"random": "a random number", "seed": "a random seed", "uuid": "a UUID", "terminal": "a terminal size"}


class Halted(BaseException):
    """Unwinds the thread that met a divergence, where the run lives in a process that must go on."""


class Debugger(Protocol):
    """It may hold the program at each of these moments. The engine's lock is held, so other lanes wait too."""

    def before_step(self, n: int, name: str, lane: Lane) -> None: ...

    def raised(self, error: BaseException, summary: str) -> None: ...

    def stopped(self, stopped: Stopped) -> None: ...

    def breakpoint(self, frame: FrameType) -> None: ...


class Engine:
    """Whoever starts a program makes its engine. Interceptors see it only through a `Session`.

    `halt` ends the program in a way that it cannot catch. A program that records itself has none.
    """

    def __init__(
        self,
        plan: Plan,
        journal: Journal,
        halt: Callable[[], NoReturn] | None,
        write: Write | None = None,
        store: Store | None = None,
    ) -> None:
        self.plan, self._halt = plan, halt
        self.folder = os.getcwd()
        if plan.worker or plan.is_successor:  # It may have been started from within the overlay.
            self.folder = self.folder.removeprefix(plan.overlay)
        self.lock = threading.RLock()
        self.is_live = plan.mode == "record"  # The program acts on the world. A resume gets there later.
        self.is_strict = plan.mode == "replay"  # Nothing that the program does will ever reach the world.
        self.closed = self.stopped = self.covers_process = False
        self.is_cancelled = False  # Another thread sets this, to stop a run in this process at its next call.
        self.detached = False  # The run is over, and the program goes on unobserved.
        self.is_background = False  # It makes no run, and only looks on.
        self.offspring: list[Lane] = []  # The tasks and threads of a warm run that are the program's own.
        self.setting_up: Callable[[], AbstractContextManager[None]] = nullcontext
        self.on_close: list[Callable[[], None]] = []
        self.on_going_live: list[tuple[Callable[[], None], Callable[[], None]]] = []  # Each is a check and a change.
        self.before_next_step: list[Callable[[], None]] = []
        self.around_steps: list[Callable[[], None]] = []
        self.before_unshared: Callable[[str], None] = lambda what: None  # Copies of this process cannot share that.
        self.debugger: Debugger | None = None
        self._open_calls: set[Live] = set()
        self._parts: dict[type, Any] = {}
        self._prefixes = PrefixCache()
        self._missing_credentials = sorted(name for name, value in environment().items() if PLACEHOLDER in value)

        self._store = store = store or Store(Path(plan.store))
        self._open_record()
        source, base = self.playback.source, self.playback.base
        self.rules = self.recorded.rules if plan.run else CURRENT_RULES
        self.credentials = credentials_under(self.rules, environment(), plan.secrets)
        # A plugin changes what counts as a step, so a run is played back with no others than it had.
        self.plugins = entry_points.usable(self.recorded.plugins if plan.run else None)
        missing = ", ".join(sorted(set(self.recorded.plugins) - self.plugins))
        if missing and not self.is_strict:
            raise RefusedError(f"the run was recorded with the plugin {missing}, which cannot be loaded", "install it")
        self.is_warm = self.recorded.warm is not None  # The run is one of many in its process.
        self.background: Background | None = None
        if plan.run and self.recorded.warm:
            end = max((step.started for step in self.playback.steps), default=0)
            self.background = Background(source, store, plan.run, base, end)
            self.start_up_reads = RecordedReads(self.background.reads(), lambda name: None, lambda: None)
            self.setting_up = lambda: lanes.entered(Lane(self, "set-up", is_recorded=False))
        self.recorder = Recorder(
            journal, None if self.is_strict else write or store.write, self.credentials, self.reads
        )
        self.recorder.begin_process(is_first=not (plan.worker or plan.is_successor), is_worker=bool(plan.worker))
        self._repairs: Repairs | None = None
        if plan.mode in ("rerun", "resume"):
            self._repairs = Repairs(self.recorder.note, plan.mode == "resume", self.playback.editor.edits)
        self.main = self.begin_job(plan.worker)
        self.recorder.describe("plugins", sorted(self.plugins))
        if self.recorded.warm:
            self.recorder.describe("warm", to_builtins(self.recorded.warm))
        self.declared = plan.declared or self.recorded.declared or Declared()
        if self.declared != Declared():
            self.recorder.describe("declared", to_builtins(self.declared))
        self.surroundings = Surroundings(self.folder, self.recorded.surroundings, self._keep_surrounding)
        self.playback.map_surroundings(self.surroundings.known)
        redaction.start(plan, self.playback, self.recorder, self._hook_failed)

    def _open_record(self) -> None:
        """Take up the run that the plan names, from its beginning."""
        plan = self.plan
        source = Pack(Path(plan.file)) if plan.file else self._store
        self.playback = Playback(plan, source, self._store, self._http_call)
        self.matcher, base = self.playback.matcher, self.playback.base
        self.recorded = base.manifest
        self._share_progress()
        self.reads = RecordedReads(decode_reads(source.blob(base.reads)), self._ran_out, self._overflowed)
        keeps_order = self.is_strict and plan.run == self.playback.base_id
        self.sleeps = Sleeps(self.reads, lambda: self.recorder.arrivals, self._may_skip_waits, keeps_order=keeps_order)
        self._orders: dict[str, list[int]] = defaultdict(list)  # No order is kept among processes.
        for n in filter(self.matcher.is_in_prefix, source.order(base)):
            if n in self.matcher.index.unused:  # Any other was served before an `exec`.
                self._orders[lanes.job_of(self.playback.steps[n - 1].lane)].append(n)
        # A harness has a translation of its own, and a worker may have begun in another folder than the program.
        is_one_folder = list(self.recorded.surroundings.values()).count(FOLDER) < 2
        has_workers = any(lanes.job_of(step.lane) for step in self.playback.steps)
        self._maps_answers = not self.recorded.harness and (is_one_folder or not has_workers)

    def _share_progress(self) -> None:
        self.siblings = Siblings(self.plan, self.matcher)
        self._budget = None if self.plan.max_cost is None else Budget(self.plan.max_cost, self.siblings)

    def go_on_with(self, plan: Plan) -> None:
        """In a copy of a template, take up a fork with the same prefix, or a run that has been the same so far."""
        self.plan, earlier = plan, self.siblings
        self.surroundings.find_process()
        if self._repairs:
            self.playback.take_edits(self._store.run(plan.run or "").edits)
            self._repairs.take_edits(self.playback.editor.edits)
            self._share_progress()
        else:
            self._open_record()
            self.recorder.reads = self.reads
            self.playback.map_surroundings(self.surroundings.known)
            self.begin_job(None)
        self.siblings.take_over(earlier)

    @staticmethod
    def of(lane: Lane) -> "Engine":
        return cast(Engine, lane.owner)

    @staticmethod
    def current() -> "Engine | None":
        """Return the engine of the run that the calling code is part of, if any."""
        lane = lanes.in_a_run()
        return Engine.of(lane) if lane else None

    def locked(self) -> lanes.locked:
        return lanes.locked(self.lock)

    def part(self, key: type, make: Callable[[], T]) -> T:
        """Return state that lasts as long as the run, and make it on first use."""
        if key not in self._parts:
            with self.locked():
                if key not in self._parts:
                    self._parts[key] = make()
        return cast(T, self._parts[key])

    def begin_job(self, worker: Worker | None) -> Lane:
        """Return the first lane of this process, or of a job that it takes up. Its answers are ordered from now on."""
        lane = Lane(self, worker.lane if worker else "main")
        lane.tips = frozenset(worker.tips if worker else ())
        order = self._orders.pop(lanes.job_of(lane.name), [])
        self._sequencer = Sequencer(order, self.playback.steps, self.recorder.note, self._wait_for_sleeps)
        return lane

    def finished_in_worker(self, lane: str, step: Id, parents: frozenset[Id]) -> None:
        self.siblings.tell("finished", [lane, step, sorted(parents)])

    def begin(self, make_call: Callable[[], Call], lane: Lane, site: str | None) -> Waiting[Live | Served]:
        return Waiting(self._answer(make_call, lane, site), self.lock)

    def begin_http(self, request: Request, body: bytes, lane: Lane) -> Waiting[Live | Served]:
        def answer() -> Wait[Live | Served]:
            if telemetry.is_telemetry(request, body, self.rules):
                address = _ID.sub("ID", self.credentials.text(telemetry.address_of(request).rpartition("@")[2]))
                self.recorder.describe("housekeeping", "telemetry", f"{request.method} {address}")
                return Unrecorded(request, body) if self.is_live else self._serve(stubs.DROPPED)
            if header(request.headers, "upgrade").lower() == "websocket":
                detail = f"a websocket to {request.target.partition('?')[0]}"
                self.guard(detail, WRAP_IT)
                self.gap("websocket", detail, WRAP_IT, needs_world=True)
            return (yield from self._answer(partial(self._http_call, request, body), lane, lane.site()))

        return Waiting(answer(), self.lock)

    def gap(
        self, boundary: str, detail: str, remedy: str, *, needs_world: bool = False, hides_changes: bool = True
    ) -> None:
        if lanes.is_onlooker():
            return
        hides_changes = hides_changes and not needs_world and self.rules != FIRST_RULES
        with self.locked():
            function = frames.called_function() if needs_world and remedy == WRAP_IT else None
            remedy += f', or put "{function}" among the `tools` of the settings' if function else ""
            site = frames.site(self.folder)
            self.recorder.gap(Gap(boundary, detail, remedy, site, needs_world, hides_changes, function))

    def uncompared(self, what: str) -> None:
        with self.locked():
            text = escape_surrogates(self.credentials.text(what))
            if self.rules == FIRST_RULES:
                self.recorder.note(f"not compared: {text}")
            elif self.is_strict and not lanes.is_onlooker():
                self.recorder.append_once(text, Uncompared(text))

    def guard(self, detail: str, remedy: str) -> None:
        """Stop the program before it does something that tine cannot serve, unless it acts on the world anyway."""
        if lanes.is_onlooker():
            lanes.block(detail)
        with self.locked():
            if not self._try_going_live():
                if self.closed:
                    raise PermissionError(f"tine blocked {detail}")
                reason = f"blocked {self.credentials.text(detail)}, which tine does not capture"
                self._stop_at(None, "diverged", reason, remedy)

    def raised(self, error: BaseException) -> None:
        """Record an exception that ends the program or one of its threads."""

        def clean(text: str) -> str:
            return escape_surrogates(self.credentials.text(text.replace(self.folder + os.sep, "")))

        with self.locked():
            stack = list(traceback.walk_tb(error.__traceback__))
            own = [f"{f.f_code.co_filename}:{line}" for f, line in stack if frames.package_of(f) == frames.OWN]
            summary = f"{type_name(type(error))}: {message_of(error)}".removesuffix(": ")
            whole = "".join(traceback.format_exception(error))
            site, libraries = clean(own[-1]) if own else None, [*reversed(frames.libraries_in(stack[::-1]).values())]
            self.recorder.append(Raised(clean(summary), clean(whole), site, libraries, self._missing_files()))
            if self.debugger:
                self.debugger.raised(error, clean(summary))

    def notes(self, kind: str) -> list[Note]:
        """Return what has been said of the run that is played back, oldest first."""
        runs = {self.playback.base_id, self.plan.run} if self.plan.run else set()
        with self.locked():
            notes = [note for run in runs for note in notes_of(self.playback.source, run, kind)]
        return sorted(notes, key=lambda note: note.created)

    def refuse(self, reason: str, hint: str) -> NoReturn:
        self.stop(Stopped("refused", reason, site=frames.site(self.folder), hint=hint))

    def stop(self, stopped: Stopped) -> NoReturn:
        if lanes.is_onlooker():
            lanes.block(f"this call ({stopped.reason})")
        with self.locked():
            libraries = [*reversed(frames.libraries_at_work().values())]
            self.recorder.append(structs.replace(stopped, libraries=libraries, missing=self._missing_files()))
            if self.debugger:
                self.debugger.stopped(stopped)
            self.siblings.tell("stopped", True)
            self.on_close.clear()
            self.stopped = True
            if self.plan.mode == "resume":  # Calls in flight stay open, so that the next resume finds them in doubt.
                self.recorder.close()
            else:
                self.close()
            assert self._halt
            self._halt()

    def pause(self, reason: str) -> NoReturn:
        """End the run where it stands, as a kill would. Only a program that records itself unwinds, by an exception."""
        with self.locked():
            self.recorder.append(Suspended(escape_surrogates(self.credentials.text(reason))), durable=True)
            if self._halt:
                self.recorder.close()
                self._halt()
        raise Paused(reason)

    def close_open_calls(self) -> None:
        self._settle()
        for exchange in list(self._open_calls):
            exchange.close()

    def close(self) -> None:
        while self.on_close:
            self.on_close.pop()()
        with self.locked():
            if not self.closed:
                self.close_open_calls()
                if not self.stopped:
                    self._try_going_live()
                if self.playback.editor.applied:
                    self.recorder.append(Edited(sorted(self.playback.editor.applied)))
                self.recorder.close()
                self.closed, self.detached = True, self.is_live

    def _missing_files(self) -> list[str]:
        at_hand = {*self.recorded.before, *(self.recorded.carried if self.is_strict else ())}
        only_read = (name for name in self.recorded.files if name not in at_hand)
        return [name for name in only_read if not os.path.exists(frames.absolute(name, self.folder))]

    def _keep_surrounding(self, value: str, kind: str) -> None:
        if self.rules != FIRST_RULES:
            self.recorder.describe("surroundings", kind, value)

    def _may_skip_waits(self) -> bool:
        """A wait counts once the world is asked, and where other processes or a program that goes on share the time."""
        if not self._halt or self.siblings.exist or self.debugger:
            return False
        if self.plan.mode == "resume":
            return not self.matcher.prefix_is_served()
        return self.is_strict or (self.plan.mode == "rerun" and not self.matcher.is_past_prefix)

    def _wait_for_sleeps(self, n: int) -> Wait[None]:
        return self.sleeps.before_answer(self.playback.base.steps[n - 1], self._sequencer.seconds(n))

    @property
    def is_in_local_call(self) -> bool:
        return any(exchange.kind not in ("model", "http", "process") for exchange in self._open_calls)

    def _settle(self) -> None:
        for callback in self.around_steps:
            callback()
        while self.before_next_step:
            self.before_next_step.pop(0)()

    def _http_call(self, request: Request, body: bytes) -> Call:
        return http_call(
            request, body, self.credentials, self.plan.read_only, plugins=self.plugins, cache=self._prefixes
        )

    def _answer(self, make_call: Callable[[], Call], lane: Lane, site: str | None) -> Wait[Live | Served]:
        if lanes.is_onlooker():
            lanes.block(make_call().name)
        if self.closed and self.plan.run:
            raise SystemExit  # A finalizer or a daemon thread must not go live after the end.
        if self.is_cancelled:
            self.refuse("the task that awaited it was cancelled", "run it again")
        self._settle()
        self.siblings.catch_up()
        call = make_call()
        self.surroundings.look_in(as_text(call.request, b"").encode(errors="replace"), call.body)
        if call.asks_unknown_api and not self.is_strict:
            detail = f"the prompt, answer and cost of {call.name}, which looks like a model call in an unknown format"
            self.gap(UNKNOWN_MODEL, detail, "add its format with a provider plugin", hides_changes=False)
        if not lane.is_recorded:
            return self._draw(call, is_set_up=True) or self._without_background(call, lane)
        try:
            query = Query(call, lane.name, self.playback.exact_keys(call))
            is_loose = not any(self.matcher.index.candidates(query.keys))
            may_draw = self.background and not self.matcher.expects(query.keys)
            if may_draw and (drawn := self._draw(call, comes_later=not is_loose)):
                return drawn
            if is_loose:
                query.keys = self.playback.loose_keys(call)
            while isinstance(decision := self.siblings.decide(query), WaitFor):
                seconds = decision.seconds + (PATIENCE_SECONDS if self.siblings.exist else 0)
                is_over = partial(self.siblings.is_over, decision)
                yield from self._sequencer.wait_for_others(partial(until, is_over, seconds, self.siblings.exist))
            if self._halt and self.siblings.news("stopped"):
                self._halt()
            for match in self.playback.rules_needed(call, query.matched) if is_loose and query.matched else ():
                self.recorder.append(match)
            if self.matcher.forks_at_first_difference and not isinstance(decision, Keep):
                self._sequencer.relax()
            if self.debugger and not isinstance(decision, Stop):
                n = decision.step if isinstance(decision, Keep) else query.position
                self.debugger.before_step(n, call.name, lane)
            match decision:
                case Keep(n):
                    return self._keep(n, call, lane)
                case Action.GO_LIVE if query.call.moves_provider:
                    return (yield from self._ask_another_provider(query, lane, site))
                case Action.GO_LIVE:
                    return self._go_live(query, lane, site)
                case Simulate(examples):
                    return (yield from self._simulate(query.call, examples, lane, site))
                case Rehearse():
                    return self._rehearse(decision, query, lane, site)
                case Action.IGNORE:
                    return self._serve(stubs.SUCCEEDED)
                case Action.NOT_INSTALLED:
                    self.recorder.note(f"{call.name} is in no cassette, so it failed as if it were not installed")
                    return self._serve(stubs.not_installed())
                case Stop():
                    self._stop_for(decision, query, site)
            reply = self.playback.new_reply(decision, query) or self._stop_for(
                self.matcher.no_answer(query), query, site
            )
            pending = self.recorder.begin(query.call, lane, site)
            self._heard(query.call, reply)
            self.recorder.commit(pending, reply)
            return self._serve(self._with_folders_of_here(call, reply, query.position), pending.slot)
        except TineError as error:  # The program must not mistake it for an error of the call.
            self.stop(refusal(error, site))

    def _draw(self, call: Call, *, is_set_up: bool = False, comes_later: bool = False) -> Served | None:
        """Serve a call from the background. A resume asks the world, once it has caught up."""
        background = self.background if is_set_up or not self.is_live else None
        if not (background and (drawn := background.draw(call, is_set_up=is_set_up, comes_later=comes_later))):
            return None
        self.recorder.append(drawn[0])
        return self._serve(drawn[1])

    def _without_background(self, call: Call, lane: Lane) -> Served:
        """Answer or stop the code around a run, whose call the record does not hold."""
        if not self.background:
            hint = "call tine.record() earlier, or move the call inside the entry"
            self._stop_at(None, "diverged", f"blocked {call.name}, which came before the recording began", hint)
        is_periodic = lane is lanes.process_lane() and self.recorder.has_steps
        if not (is_periodic or (call.kind == "file" and call.effect)):
            reason = f"blocked {call.name}, which sets the process up and is not in the run's background"
            self._stop_at(None, "diverged", reason, self.background.advice())
        self.uncompared(f"{call.name}, which is no part of the request and was not performed")
        return self._serve(stubs.not_performed(call))

    def _keep(self, n: int, call: Call, lane: Lane) -> Served:
        id_, step = self.playback.base.steps[n - 1], self.playback.steps[n - 1]
        reply = self.playback.recorded_reply(n, step.origin)
        self._sequencer.begin(n, lane)
        self.playback.kept(call, n)
        self._heard(call, reply, n)
        slot = self.recorder.next_slot()
        self.recorder.append(Done(slot, id_, step, kept=n))
        if call.provider:
            self.recorder.set_delta_base(partial(self._input_of, step, call.body))
        reply = self._with_folders_of_here(call, reply, n)
        return self._serve(reply, slot, n, partial(lane.finished, id_, frozenset(step.parents)))

    def _input_of(self, step: Step, body: bytes) -> bytes:
        """The store may have to follow a long chain of deltas for what the program has just sent."""
        return body if blob_id(body) == step.input else self.playback.source.blob(step.input)

    def _with_folders_of_here(self, call: Call, reply: Reply, n: int) -> Reply:
        if not self._maps_answers:
            return reply
        reply, kinds = moved_folders.in_answer(call, reply, self.surroundings)
        for kind in kinds:
            self.recorder.append(Loosened(n, kind))
        return reply

    def _go_live(self, query: Query, lane: Lane, site: str | None) -> Live:
        call = self._prepared(query)
        self._try_going_live()
        pending = self.recorder.begin(call, lane, site)
        if self.plan.run and self.credentials.redactor:
            redaction.check_placeholders(pending, self.recorder)

        sleeps_ended = self.sleeps.ended

        def done(reply: Reply, step: Step) -> None:
            if self.sleeps.ended > sleeps_ended:
                self.sleeps.keep(object_id("step", encode(step)), self.sleeps.ended)
            for callback in self.around_steps:
                callback()
            self._open_calls.remove(exchange)
            self._heard(query.call, reply)
            if self._budget and call.is_billed:
                self._budget.charge(call, step)

        exchange = Live(self.lock, self.recorder, pending, done, needs_answer=self._repairs is not None)
        self._open_calls.add(exchange)
        return exchange

    def _ask_another_provider(self, query: Query, lane: Lane, site: str | None) -> Wait[Served]:
        call = self._prepared(query)
        translated = TranslatedCall(call)
        pending = self.recorder.begin(call, lane, site)
        if self.credentials.redactor:
            redaction.check_placeholders(pending, self.recorder)
        self.recorder.checkpoint(pending, Response())
        reply = Reply(Response(failure=Failure(CANCELLED)), b"", "live")
        try:
            reply = yield from translated.send(query.position)
        finally:
            with self.locked():
                step = self.recorder.commit(pending, reply)
                if self._budget:
                    self._budget.charge(call, step)
        for note in translated.notes:
            self.recorder.note(note)
        self._heard(query.call, reply)
        return self._serve(reply, pending.slot)

    def _simulate(self, call: Call, examples: Sequence[int], lane: Lane, site: str | None) -> Wait[Served]:
        from tine.engine.simulator import Simulator

        with lanes.suppress_capture():  # Its variables are not the program's.
            simulator = Simulator(self.plan.simulator or "")
        pending = self.recorder.begin(call, lane, site)
        try:
            reply, links = yield from simulator.answer(call, examples, self.playback, self._store, self._budget)
        except GeneratorExit:
            with self.locked():
                self.recorder.commit(pending, Reply(Response(failure=Failure(CANCELLED)), b"", "simulated"))
            raise
        pending.step = structs.replace(pending.step, links={name: self.recorder.blob(links[name]) for name in links})
        self._heard(call, reply)
        self.recorder.commit(pending, reply)
        if failure := reply.response.failure:
            raise RefusedError(failure.message, f"name another model, or give --stub '{call.name}=VALUE'")
        return self._serve(reply, pending.slot)

    def _rehearse(self, decision: Rehearse, query: Query, lane: Lane, site: str | None) -> Rehearsal:
        pending, n = self.recorder.begin(query.call, lane, site), decision.nearest
        pending.step = structs.replace(pending.step, origin="simulated")
        if not query.call.effect:
            self.recorder.note(f"this run read its own writes back from a scratch copy of {query.call.request.target}")

        def done(reply: Reply, step: Step) -> None:
            self._open_calls.remove(exchange)

        exchange = Rehearsal(self.lock, self.recorder, pending, done, needs_answer=False)
        if n:
            exchange.nearest = self.playback.new_reply(Reuse(n, "simulated"), query)
        if n and decision.replaces:
            step, read = self.playback.steps[n - 1], self.playback.source.blob
            exchange.replaced = read(step.input), read(step.output)
        self._open_calls.add(exchange)
        return exchange

    def _prepared(self, query: Query) -> Call:
        """Return a live call as it is to be sent, and set its cost aside."""
        call = query.call
        if call.provider and self._repairs:
            call = self._repairs.applied_to(call)
        elif self._repairs:
            self._repairs.check_ids(call)
        if self.plan.run and not call.moves_provider:
            is_edited = call is not query.call or bool(call.provider and self.playback.editor.applied)
            call = signed_again(call, is_edited)
        if self._budget and call.is_billed:
            self._budget.reserve(call, usage_near(self.playback.steps, query.position))
        return call

    def _heard(self, call: Call, reply: Reply, kept: int | None = None) -> None:
        if self._repairs:
            self._repairs.heard(self.playback.as_sent(call, kept) if kept else call, reply)
        self.playback.editor.heard(call, reply)

    def _serve(
        self, reply: Reply, slot: int = 0, kept: int | None = None, done: Callable[[], None] = lambda: None
    ) -> Served:
        if self.credentials.redactor:
            response, body = redaction.restore(self.credentials.redactor, reply)
            reply = replace(reply, response=response, body=body)
        return Served(
            self.lock,
            self.recorder,
            self._sequencer,
            reply,
            slot=slot,
            kept=kept,
            done=done,
            stop=self._stop_at,
            is_busy=lambda: bool(self._open_calls),
        )

    def _try_going_live(self) -> bool:
        """Let a resume that has been served all of its record act on the world. Return whether the program does."""
        if not self.is_live and self.plan.mode == "resume" and self.matcher.prefix_is_served():
            for check, _ in self.on_going_live:
                check()
            self.is_live = True
            self.recorder.flush()
            self.recorder.append(Continued(), durable=True)
            for _, change in self.on_going_live:
                change()
        return self.is_live

    def _stop_for(self, stop: Stop, query: Query, site: str | None) -> NoReturn:
        stopped = self.playback.stopped(stop, query, site)
        if stop.kind == "no credential":
            hint = "if it was an argument, give it again with `-- CMD`; if it came from a sign-in, fork before that"
            if self._missing_credentials:
                hint = f"set {', '.join(self._missing_credentials)}"
            stopped = structs.replace(stopped, hint=hint)
        if stop.kind == "unknown API":
            hint = f"if it changes nothing, let it go live with --read-only {query.call.name!r}"
            stopped = structs.replace(stopped, hint=hint)
        self.stop(stopped)

    def _stop_at(self, n: int | None, verdict: Verdict, reason: str, hint: str = "") -> NoReturn:
        self.stop(Stopped(verdict, reason, n or self.matcher.next_step(), frames.site(self.folder), hint=hint))

    def _ran_out(self, name: QueueName) -> None:
        """An extra random read is a divergence, since it could go another way next time. Any other is a note."""
        _, reader, kind = name
        if self.background and self.background.has_drawn:  # It is filling a cache, which the recording found full.
            return
        if self.is_strict and reader == frames.OWN and not (kind.startswith("file ") or self.recorded.imported):
            with self.locked():
                what = next((words for start, words in _READS.items() if kind.startswith(start)), "a time")
                site = frames.site(self.folder)
                reason = f"{site or 'the code'} asked for {what} that the recording does not hold"
                if kind.startswith(("random", "seed")):
                    self.recorder.append(Doubted(Stopped("diverged", reason, site=site)))
                else:
                    self.recorder.note(reason)

    def _overflowed(self) -> None:
        self.gap("clock", f"more than {MAX_QUEUE:,} reads in one loop", "sleep between reads", hides_changes=False)

    def _hook_failed(self, error: BaseException) -> None:
        """The message of the error may quote the text, so only its type is told."""
        reason = f"the redaction hook raised {type(error).__name__}"
        if not (self.is_live or self.stopped):
            self.refuse(reason, "put its module in the working folder, with all that it imports")
        gap = Gap("redaction", f"text that was left out whole because {reason}", "mend the hook", needs_world=True)
        self.recorder.append_once(gap, Missed(gap))
