"""Cached replay, rerun and resume: the program's real code against the record."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from dataclasses import replace as with_fields
from functools import partial
from pathlib import Path
from subprocess import DEVNULL
from tempfile import gettempdir
from typing import Literal

from msgspec.structs import replace

from tine.engine.builder import BuiltStep, RunBuilder
from tine.engine.call import first_match
from tine.engine.client_ids import IDS, STAMPS, TIMES
from tine.engine.divergence import Divergence, explain, other_ending, unused_step
from tine.engine.events import HOUSEKEEPING_DIFFERS, INTERLEAVED, RACED, Begun, Drew, Loosened, Stopped
from tine.engine.loose_keys import Volatile
from tine.engine.plan import Plan
from tine.engine.screen import finally_shown
from tine.engine.simulator import Simulator, remember_answers
from tine.engine.surroundings import FOLDER, HOME, KINDS, OF_A_HARNESS, unwrapped
from tine.engine.translated import check_key
from tine.errors import InputError, IntegrityError, RefusedError, TimedOutError
from tine.objects.ids import Id, short
from tine.objects.model import CURRENT_RULES, Declared, Lineage, Manifest, RunRecord
from tine.providers.prices import INSTALL_HINT, prices_installed
from tine.runtime import environment, resume
from tine.runtime.code import packages
from tine.runtime.launcher import Stream, journalled, scratch_folder
from tine.runtime.program import CodeError, Program
from tine.runtime.templates import pool
from tine.runtime.templates.pool import Templates
from tine.runtime.templates.template import NoCopyError
from tine.store.source import ObjectSource
from tine.store.store import Store, check_ref, now

Verdict = Literal["exact", "equivalent", "diverged", "needs-rerun", "refused"]

_REDRAWN = "output that was drawn over, such as the frames of a spinner"
_WRAPPED = "white space in output that was wrapped around a path"
_HOW_MATCHED = {
    **dict.fromkeys((_REDRAWN, _WRAPPED, INTERLEAVED, RACED, TIMES, STAMPS), "not compared"),
    **dict.fromkeys((*KINDS, *OF_A_HARNESS), "mapped to that of the recording"),
    IDS: "mapped one to one",
}


@dataclass(frozen=True)
class Attempt:
    """What came of one replay, rerun or resume."""

    verdict: Verdict
    root: Id | None = None
    entries: Sequence[BuiltStep] = ()
    divergence: Divergence | None = None
    refusal: RefusedError | None = None
    enforcement: str | None = None
    notes: list[str] = field(default_factory=list)
    run: Id | None = None  # A rerun or a resume saved this run.
    code: dict[str, Id] = field(default_factory=dict)
    findings: Sequence[str] = ()  # The notes, without those that any replay of the run would have.
    drawn: Sequence[Drew] = ()
    commit: str = ""
    afresh: str = ""  # Why it did not start from a copy of a process, though others were to.


class Replayer:
    def __init__(self, store: Store, source: ObjectSource, run_id: Id, program: Program, move_head: bool) -> None:
        self._store, self._source, self._id, self._program = store, source, run_id, program
        self._move_head, self._name = move_head, f"run {short(run_id)}"
        self._run = source.run(run_id)
        self._base_id = self._run.base or run_id
        self._base = source.run(self._base_id)
        self._steps = source.steps(self._base)
        self._templates = pool.CURRENT.get() if program.is_launched else None
        if source is store and program.is_launched:  # A file was hashed whole when it was opened.
            self._check_bytes()
        self._is_local = store.is_trusted(run_id)

    def _check_bytes(self) -> None:
        store, templates = self._store, self._templates
        if templates and templates.is_checked(store, self._base_id):
            return
        for found in store.reach(self._id):
            store.read(*found)
        if templates:
            templates.keep_at_hand(store, self._base_id, dict(zip(self._base.steps, self._steps, strict=True)))

    def replay(self, plan: Plan, output: Stream) -> Attempt:
        if refusal := self._refusal():
            return Attempt("refused", refusal=refusal)
        try:
            return self._in_copy_or_afresh(plan, output, partial(self._replay, plan, output))
        except CodeError as error:
            return Attempt("refused", refusal=error)

    def _replay(self, plan: Plan, output: Stream, templates: Templates | None) -> Attempt:
        with self._executed(plan, None, output, templates) as builder:
            stop = builder.stopped or self._judge_ending(plan, builder)
            # What a library read as it was imported came from another run, and must not be what fails this one.
            fails = stop.cause != "time-out" if stop else HOUSEKEEPING_DIFFERS in builder.uncompared
            if templates and fails:
                raise NoCopyError("a run that does not pass in a copy is replayed again")
            return self._attempt(plan, builder, stop)

    def rerun(self, plan: Plan, name: str | None, output: Stream) -> Attempt:
        if plan.max_cost is not None and not prices_installed():
            raise RefusedError("--max-cost needs prices, and genai-prices is not installed", INSTALL_HINT)
        models = [self._source.edit_value(edit) for edit in self._run.edits if edit.op == "model"]
        if models and self._run.base:
            later = self._steps[len(self._run.steps) :]
            check_key(models[-1], ((step.call.api, self._source.request(step).target) for step in later if step.call))
        if plan.simulator is not None:
            Simulator(plan.simulator).check(has_budget=plan.max_cost is not None)
        self._prepare_to_go_live(name)
        return self._in_copy_or_afresh(plan, output, partial(self._rerun, plan, name, output))

    def _rerun(self, plan: Plan, name: str | None, output: Stream, templates: Templates | None) -> Attempt:
        with self._executed(plan, name, output, templates) as builder:
            stop = builder.stopped or unused_step(builder, self._steps, len(self._run.steps) if self._run.base else 0)
            self._note_idle_options(builder, plan, finished=stop is None)
            self._note_unread_writes(builder)
            saved = builder.seal(self._store) if builder.went_live or not stop else None
            if saved:
                remember_answers(self._store, saved, (entry.step for entry in builder.entries if not entry.kept))
            return self._attempt(plan, builder, stop, saved)

    def resume(self, plan: Plan, name: str | None, output: Stream) -> Attempt:
        resume.check_kind(self._name, self._run, self._program.is_launched)
        self._prepare_to_go_live(name)
        resume.check_unchanged(self._name, self._run.manifest, self._program.folder)
        resume.check_doubts(self._source, self._run, plan)
        with self._executed(plan, name, output) as builder:
            if builder.is_a_run:
                return self._attempt(plan, builder, builder.stopped, builder.seal(self._store))
            if builder.paused is not None:
                raise RefusedError(f"{self._name} is still paused: {builder.paused}", "give it what it waits for")
            ended = unused_step(builder, self._steps, len(self._steps))
            return self._attempt(
                plan, builder, builder.stopped or ended or Stopped("refused", "the program was stopped")
            )

    def _in_copy_or_afresh(self, plan: Plan, output: Stream, attempt: Callable[[Templates | None], Attempt]) -> Attempt:
        if not (self._templates and self._templates.is_expected(plan, self._id, self._base_id)):
            return attempt(None)
        why = "a debugger watches it" if plan.debugging else "" if output == DEVNULL else "its output is wanted"
        if not why:
            try:
                return attempt(self._templates)
            except NoCopyError as error:
                why = str(error)
        return with_fields(attempt(None), afresh=why)

    def _prepare_to_go_live(self, name: str | None) -> None:
        if name is not None:
            check_ref(name)
        if refusal := self._refusal():
            raise refusal
        if not self._is_local:
            environment.check_addresses(self._base.manifest)
        if self._source is not self._store:
            self._store.copy_from(self._source, [self._id], lambda batch: None)
            self._source = self._store

    def _refusal(self) -> RefusedError | None:
        if refusal := self._source.erasure_refusal(self._id) or self._program.refusal(self._name):
            return refusal
        if self._base.manifest.rules > CURRENT_RULES:
            return RefusedError(f"{self._name} was recorded under the rules of a later tine", "upgrade tine")
        for gap in self._base.gaps:
            if gap.needs_world:
                where = f" at {gap.site}" if gap.site else ""
                message = f"{self._name} is blocked from running again: {gap.detail}{where} was not captured"
                return RefusedError(message, f"{gap.remedy}, and record again")
        return None

    @contextmanager
    def _executed(
        self, plan: Plan, name: str | None, output: Stream, templates: Templates | None = None
    ) -> Iterator[RunBuilder]:
        if self._templates and self._templates.is_interrupted:
            raise RefusedError("the experiment was interrupted", "run it again")
        manifest, source, resumes = self._base.manifest, self._source, plan.mode == "resume"
        # A stranger's word that a POST only reads would let a rerun perform it.
        declared = manifest.read_only if self._is_local or plan.mode == "replay" else ()
        read_only, secrets = sorted({*declared, *plan.read_only}), sorted({*manifest.secrets, *plan.secrets})
        appended = manifest.appended if resumes else {}
        header = RunRecord(
            "interrupted",
            now(),
            Manifest(
                rules=manifest.rules,
                before=manifest.before,
                appended=appended,
                read_only=read_only,
                secrets=secrets,
                checkout=None if plan.mode == "replay" else self._program.checkout(),
            ),
            app=self._base.app,
            identity=self._base.identity,
            lineage=Lineage(self._base_id, 1, via=self._id if self._run.base else None, resumed=resumes),
            edits=self._run.edits,
        )
        begun = Begun(header, f"{plan.mode} of {short(self._id)}", name, self._move_head)
        # An agent's loop writes no file, so its rerun is spared making the folder.
        unused = nullcontext(os.path.join(gettempdir(), f"tine-{os.urandom(8).hex()}"))
        needs_folder = self._program.is_launched or plan.mode != "rerun"
        with self._program.prepared(plan), scratch_folder() if needs_folder else unused as scratch:
            file = None if source is self._store else str(source.path)
            plan = replace(plan, scratch=scratch, file=file, run=self._id, read_only=read_only, secrets=secrets)
            plan = replace(plan, volatile=self._volatile(plan), declared=self._declared(plan))
            plan = replace(plan, keep_code=plan.mode != "replay" and bool(self._base.kept_code))
            journals = Path(scratch) if plan.mode == "replay" else self._store.journals
            opened = resume.sole_resume(self._store, self._id, begun) if resumes else journalled(journals, begun)
            with opened as journal:
                if templates:
                    builder = self._program.execute_in_copy(plan, journal, templates)
                else:
                    builder = self._program.execute(plan, journal, output)
                if (stop := builder.stopped) and stop.cause in ("input", "integrity"):
                    raise (InputError if stop.cause == "input" else IntegrityError)(stop.reason, stop.hint)
                yield builder

    def _declared(self, plan: Plan) -> Declared | None:
        declared = self._base.manifest.declared
        if declared and not (self._is_local or plan.mode == "replay"):  # Nor is its word taken that a tool only reads.
            return replace(declared, tools=[*declared.tools, *declared.read_only_tools], read_only_tools=())
        return declared

    def _volatile(self, plan: Plan) -> list[str]:
        harness = self._base.manifest.harness
        return list(dict.fromkeys([*(harness.volatile if harness else ()), *plan.volatile]))

    def _allowed_to_differ(self, plan: Plan, builder: RunBuilder) -> Volatile:
        known = builder.manifest.surroundings if self._base.manifest.surroundings else {}
        return Volatile(self._volatile(plan), known, of_harness=bool(self._base.manifest.harness))

    def _judge_ending(self, plan: Plan, builder: RunBuilder) -> Stopped | None:
        """Return why a replay that ran to its end does not pass. It passes if its root is that of a recorded run."""
        edited = any(not entry.kept for entry in builder.entries) or list(self._run.edits) != list(self._base.edits)
        if unused := unused_step(builder, self._steps, len(self._run.steps) if edited else len(self._steps)):
            return unused
        answering = {entry.step.source.run for entry in builder.entries if entry.step.source and not entry.kept}
        runs = [self._base, *(self._store.run(id_) for id_ in answering - {self._base_id})]
        known = {gap.boundary for gap in self._base.gaps}
        new = (gap for gap in builder.gaps if gap.boundary not in known and gap not in builder.gaps_of_machine)
        uncaptured = (
            Stopped("diverged", f"the code now has {gap.detail}, which tine does not capture", site=gap.site)
            for gap in new
        )
        doubt = builder.doubt or next(uncaptured, None)
        if any(run.root == builder.root and not run.unfinished for run in runs):
            return doubt
        if not (edited or self._base.unfinished):
            if doubt:  # A change in what is printed must not hide it.
                return doubt
            if self._prints_the_same(builder, self._allowed_to_differ(plan, builder)):
                return None
        if self._base.unfinished:
            return Stopped(
                "needs-rerun", f"every step matched, and the recording was {self._base.status} before its end"
            )
        if edited and self._run.base:
            return Stopped("needs-rerun", "every answer was in the cache, and no recorded run ends in this way")
        return other_ending(builder)

    def _prints_the_same(self, builder: RunBuilder, rules: Volatile) -> bool:
        """Return whether the ending differs only in output that may differ, and note by which rules."""
        recorded = self._base.outcome
        if replace(builder.outcome, stdout=recorded.stdout, traceback=recorded.traceback) != recorded:
            return False
        if Loosened(None, INTERLEAVED) in builder.loosened:
            return True
        before, now = ((m.code, m.files, m.variables, m.launch[1:]) for m in (self._base.manifest, builder.manifest))
        if Loosened(None, RACED) in builder.loosened and before == now:
            return True
        old = self._source.text(recorded.stdout)
        new = builder.blobs.get(builder.outcome.stdout or "", b"").decode(errors="backslashreplace")
        needed = []
        if rules.masked(old) != rules.masked(new) and "stdout" in self._base.manifest.terminals:
            old, new, needed = finally_shown(old), finally_shown(new), [_REDRAWN]
        whole = [unwrapped(text, builder.manifest.surroundings) for text in (old, new)]
        if rules.masked(old) != rules.masked(new) and set(rules.needed(*whole)) & {FOLDER, HOME}:
            needed += [*rules.needed(*whole), _WRAPPED]
            old, new = ("".join(rules.masked(text).split()) for text in whole)
        needed += rules.needed(old, new)
        if not needed or rules.masked(old) != rules.masked(new):
            return False
        builder.loosened += [Loosened(None, rule) for rule in needed]
        return True

    def _note_idle_options(self, builder: RunBuilder, plan: Plan, finished: bool) -> None:
        if not finished or builder.paused is not None:
            return
        inherited = sum(edit.op != "result" for edit in self._base.edits)
        for k, edit in list(enumerate(self._run.edits))[inherited:] if self._run.base else ():
            twins = {
                j for j, other in enumerate(self._run.edits) if other.flag == edit.flag and other.name == edit.name
            }
            if builder.applied_edits.isdisjoint(twins if self._base.is_blank else {k}):
                builder.notes.append(
                    f"the --{edit.flag} edit changed nothing: no request from step {edit.at} on had its target"
                )
        effects = [(e.step.name, self._store.request(e.step)) for e in builder.entries if e.step.effect and not e.kept]
        for pattern in plan.allow_effects:
            if not any(first_match([pattern], *effect) for effect in effects):
                builder.notes.append(f"--allow-effects {pattern!r} matched no effect after the fork point")

    def _note_unread_writes(self, builder: RunBuilder) -> None:
        """A database server has no scratch copy, so its reads lack what a dry run wrote."""
        recorded, written = {step.key for step in self._steps}, set[str | None]()
        for n, step in enumerate((entry.step for entry in builder.entries), 1):
            if step.boundary in ("postgres", "redis") and step.origin == "simulated" and step.key not in recorded:
                written.add(step.boundary)
            elif step.boundary in written and not (step.effect or step.name.endswith((" begin", " rollback"))):
                builder.notes.append(f"from step {n} on, reads of {step.boundary} do not hold this run's new writes")
                written.remove(step.boundary)

    def _explained(self, plan: Plan, builder: RunBuilder, stop: Stopped) -> Divergence:
        from tine.runtime.code.versions import with_changed_lines

        source, base, folder = self._source, self._base, self._program.folder
        found = explain(source, base, builder, stop, str(folder), self._allowed_to_differ(plan, builder))
        remedy = packages.remedy(base.manifest)
        if any(change.what == "package" for change in found.changed) and remedy not in builder.notes:
            builder.notes.append(remedy)
        return with_changed_lines(found, source, base, builder.manifest, folder, self._program.working_folder)

    def _attempt(self, plan: Plan, builder: RunBuilder, stop: Stopped | None, saved: Id | None = None) -> Attempt:
        findings = []
        if not (self._steps or builder.entries or builder.stopped):
            findings.append("no step was captured, so only the output and the exit code were compared")
        for rule in dict.fromkeys(match.rule for match in builder.loosened):
            steps = ", ".join(str(match.step) for match in builder.loosened if match.rule == rule and match.step)
            where = f", at step {steps}" if steps else ""
            how = _HOW_MATCHED.get(rule, "matched only by a rule for volatile text")
            findings.append(f"{how}: {rule}{where}")
        gaps = [*self._base.gaps, *(gap for gap in builder.gaps if gap.hides_changes or not self._base.gaps)]
        if self._base.manifest.begins.startswith("agent "):  # Only its tools could use a native client.
            gaps = [gap for gap in gaps if gap.boundary != "native"]
        hidden = [*(gap.detail for gap in gaps if gap.hides_changes), *builder.uncompared]
        set_up = dict.fromkeys(each.name for each in builder.drawn if each.is_set_up)
        earlier = dict.fromkeys(each.name for each in builder.drawn if not each.is_set_up)
        findings += (f"drawn from the background: {name}" for name in earlier)
        routine = [f"set up from the background: {', '.join(set_up)}"] if set_up else []
        divergence = refusal = None
        if stop is None or stop.cause == "ending":
            findings += (f"not compared: {what}" for what in dict.fromkeys(hidden))
        if stop is None:
            routine += (f"not captured: {gap.detail}" for gap in gaps if not gap.hides_changes)
            left_out = builder.manifest.housekeeping.items()
            routine += (f"dropped as telemetry: {what}" for what, why in left_out if why == "telemetry")
        elif stop.verdict == "refused":
            refusal = (TimedOutError if stop.cause == "time-out" else RefusedError)(stop.reason, stop.hint)
        else:
            divergence = self._explained(plan, builder, stop)
        return Attempt(
            verdict=stop.verdict if stop else "equivalent" if builder.loosened or hidden or earlier else "exact",
            root=None if builder.loosened else builder.root,
            entries=builder.entries,
            divergence=divergence,
            refusal=refusal,
            enforcement=builder.enforcement,
            notes=[*builder.notes, *routine, *findings],
            findings=[*builder.notes, *findings],
            run=saved,
            drawn=builder.drawn,
            code=builder.manifest.code,
            commit=self._program.commit,
        )
