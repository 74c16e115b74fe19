"""An ordered account of what was recorded. It reads the record, and executes nothing."""

import json
import re
import shlex
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import asdict as fields_of

from tine.actions.bodies import APPROVE, Decided, Dispatched, Escalated, Interpreted, Resolved, Settled, dumps
from tine.actions.recorded import Recorded, RecordedActions
from tine.api.audit.continuation import continuation
from tine.api.bodies import body_text, failure_text, is_binary
from tine.api.results import read_edits, read_outcome
from tine.api.step import Step
from tine.history.changes import changes
from tine.history.contents import Contents, contents, decode_json
from tine.history.request_reader import RequestReader
from tine.objects.ids import blob_id, short
from tine.objects.model import INTERRUPTED, TOKEN_COUNTS, Gap, Identity, RunRecord
from tine.privacy.placeholders import placeholders_in, removals_in
from tine.providers.base import Message, ToolCall, beside_text
from tine.signing.verification import Verification
from tine.store.source import ObjectSource
from tine.store.store import Store

Json = dict[str, Any]

STATEMENT = "This is a record of what happened, and no re-execution: no code was run and no model was asked."
_CONVERSATIONS = 8  # A model request is compared with this many earlier ones.
_PRIVACY = {
    "removed": "The application removed a value here, so the model never saw it.",
    "kept_out": "The model saw the real value. It was only kept out of the record.",
    "sent_as_placeholder": "This run got the placeholder from a redacted record, and the model saw only that.",
}


@dataclass(frozen=True)
class AuditEntry:
    """One step of an audit, with its facts in `details`."""

    n: int
    id: str
    kind: str
    name: str
    time: str | None
    details: Json
    action: str | None = None  # The governed action that it is part of, by the id of that action's first step.
    privacy: dict[str, list[str]] = field(default_factory=dict)  # The marks in a model's request, by their fate.


@dataclass(frozen=True)
class Audit:
    """An account of a run, or of the step `focus` and what led to it."""

    run: str
    about: Json
    focus: int | None
    entries: Sequence[AuditEntry]
    changes: Sequence[Json]  # Each has `step`, `what` and `status`.
    output: Json
    verification: Verification
    breaches: Sequence[str]  # The dispatches that their recorded decision does not cover.
    privacy: Sequence[Json]  # Each has `mark`, `fate`, `meaning` and `steps`.
    not_captured: Sequence[str]
    notes: Sequence[Json]  # What was said of the run afterwards. No signature of the run covers it.
    statement: str = STATEMENT


def audit(
    objects: ObjectSource, run_id: str, steps: Sequence[Step], *, focus: int | None, verification: Verification
) -> Audit:
    run = objects.run(run_id)
    describer = StepDescriber(objects, run)
    recorded = describer.actions
    shown = steps if focus is None else [steps[n - 1] for n in _selection(recorded, focus)]
    entries = list(describer.entries(shown))
    actions = [action for action in recorded.actions if not focus or focus in action.numbers]
    return Audit(
        run=run_id,
        about=_about(objects, run),
        focus=focus,
        entries=entries,
        changes=list(_changes(shown, entries)),
        output={name: value for name, value in asdict(read_outcome(objects, run)).items() if value not in (None, "")},
        verification=verification,
        breaches=[f"step {a.numbers[0]}, {a.name}: {why}" for a in actions if (why := recorded.breach(a))],
        privacy=_privacy(entries),
        not_captured=[*map(_gap, run.gaps), *_not_captured(run, steps, shown)],
        notes=list(_notes(objects, run_id)),
    )


def is_step_id(text: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{8,64}", text))


def run_holding(store: Store, step_id: str) -> str | None:
    """Return the run that made a step, or its latest resume. A fork or a rerun that shares it is a last resort."""
    found = None
    for id_ in store.newest_runs() if is_step_id(step_id) else ():
        run = store.run(id_)
        if any(own.startswith(step_id) for own in run.steps):
            found = id_
            if run.lineage is None or run.lineage.resumed:
                break
    return found


def _selection(record: RecordedActions, focus: int) -> list[int]:
    """Return the step or its whole action, the model call that led to it, and the retrievals before it."""
    action = next((action for action in record.actions if focus in action.numbers), None)
    own = action.numbers if action else [focus]
    retrievals = [n for n in record.ancestors(own[0]) if record.steps[n - 1].kind == "retrieval"]
    model = record.source_of(action) if action else record.model_step(focus)
    return sorted({*own, *retrievals, model or focus})


def _about(objects: ObjectSource, run: RunRecord) -> Json:
    manifest, origin = run.manifest, None
    if lineage := run.lineage:
        made = "resume" if lineage.resumed else "fork" if run.status == "forked" else "rerun"
        origin = f"{made} of run {lineage.parent} at step {lineage.at}"
    about = {
        "status": run.status,
        "recorded": _moment(run.created),
        "app": run.app,
        **fields_of(run.identity or Identity()),
        "command": shlex.join(manifest.command),
        "arguments": objects.text(manifest.arguments),
        "input": objects.text(manifest.stdin),
        "origin": origin,
        "edits": [asdict(edit) for edit in read_edits(objects, run)],
        "root": run.root,
        "python": manifest.python,
        "commit": manifest.checkout and manifest.checkout.commit,
        "working_tree": manifest.checkout and {True: "dirty", False: "clean", None: "unknown"}[manifest.checkout.dirty],
        "code": dict(manifest.code),
        "files_read": dict(manifest.files),
        "code_kept": dict(_kept_code(objects, run)),
    }
    return {name: value for name, value in about.items() if value}


def _kept_code(objects: ObjectSource, run: RunRecord) -> Iterator[tuple[str, str]]:
    hashes = run.manifest.files | run.manifest.code
    for name, id_ in run.kept_code.items():
        yield name, "erased" if objects.is_erased(id_) else "whole" if hashes.get(name) == id_ else "scrubbed"


def _changes(steps: Sequence[Step], entries: Sequence[AuditEntry]) -> Iterator[Json]:
    for step, entry in zip(steps, entries, strict=True):
        if step.effect:
            yield {"step": step.n, "what": step.name, "status": _status(step)}
        for change in entry.details.get("state_changes", ()):
            yield {"step": step.n, "what": change, "status": "state"}


def _status(step: Step) -> str:
    if step.origin != "live" and not (step._record.origin == "live" and step.source):
        return f"not performed: the answer is {step.origin}"
    done = "in doubt" if step.error == INTERRUPTED else "attempted, and failed" if step.failed else "performed"
    return done + (f" in run {short(step.source.run)}" if step.source else "")


def _privacy(entries: Sequence[AuditEntry]) -> list[Json]:
    steps: dict[tuple[str, str], list[int]] = defaultdict(list)
    for entry in entries:
        for fate, marks in entry.privacy.items():
            for mark in marks:
                steps[mark, fate].append(entry.n)
    return [{"mark": mark, "fate": fate, "meaning": _PRIVACY[fate], "steps": n} for (mark, fate), n in steps.items()]


def _not_captured(run: RunRecord, steps: Sequence[Step], shown: Sequence[Step]) -> Iterator[str]:
    if run.unfinished:
        yield f"The run was {run.status}, so its end is not in this record."
    if run.manifest.imported:
        yield f"tine did not see this run: it was imported from {run.manifest.imported}."
    if erased := [str(step.n) for step in shown if step.erased]:
        yield f"Erased afterwards: payloads of step {', '.join(erased)}."
    declared = {step.name.rpartition(" ")[2] for step in steps if step.kind != "model"}
    if unseen := sorted({name for step in shown for name in step.tool_calls} - declared):
        yield f"What the program did inside {', '.join(unseen)}, other than the calls and writes that are listed."
    if redacted := run.manifest.redact:
        yield f"Personal data, which was redacted before it was written: {', '.join(redacted)}."
    yield "Credentials, which read tine-secret, and all that happened inside a provider or another service."


def _gap(gap: Gap) -> str:
    return f"{gap.detail[:1].upper()}{gap.detail[1:]}" + (f", at {gap.site}." if gap.site else ".")


def _notes(objects: ObjectSource, run_id: str) -> Iterator[Json]:
    notes = sorted(map(objects.note, objects.note_ids(run_id)), key=lambda note: note.created)
    for note in notes:
        if note.kind not in ("signature", "attestation"):
            yield {"kind": note.kind, "time": _moment(note.created), "body": note.body}


def _moment(microseconds: int) -> str:
    return datetime.fromtimestamp(microseconds / 1e6, UTC).isoformat(timespec="milliseconds")


class StepDescriber:
    """Turns steps into the facts that a reviewer asks for."""

    def __init__(self, objects: ObjectSource, run: RunRecord) -> None:
        self._objects, self._run = objects, run
        self.actions = RecordedActions(objects, run)
        self._owners = {n: action for action in self.actions.actions for n in action.numbers}

    def entries(self, steps: Sequence[Step]) -> Iterator[AuditEntry]:
        """Describe the steps in order. A conversation or a policy that one of them has shown is cited afterwards."""
        conversations: deque[tuple[int, Contents]] = deque(maxlen=_CONVERSATIONS)
        policies: dict[str, int] = {}
        reader = RequestReader()
        for step in steps:
            action, privacy = self._owners.get(step.n), {}
            if action and step.n in action.steps.values():
                details = self._governed(action, step, policies)
            elif (found := contents(self._objects, step._record, reader)).answer:
                details, privacy = _model(step, found, conversations), self._privacy(step, found)
                conversations.appendleft((step.n, found))
            else:
                details = _call(step, found)
            source = step.source and f" from step {step.source.step} of run {short(step.source.run)}"
            details |= {
                "error": details.get("error") or step.error,
                "erased": step.erased or None,
                "origin": None if step.origin == "live" else step.origin + (source or ""),
                "called_at": step.site,
            }
            shown = {name: _shallow(value) for name, value in details.items() if value not in (None, "", [], {})}
            time = _moment(step._record.started) if step._record.started else None
            first = self._run.steps[action.numbers[0] - 1] if action else None
            yield AuditEntry(step.n, step.id, step.kind, step.name, time, details=shown, action=first, privacy=privacy)

    def _privacy(self, step: Step, contents: Contents) -> dict[str, list[str]]:
        held = placeholders_in(contents.input) if self._run.manifest.redact else []
        sent = self._objects.text(step._record.links.get("placeholders")).split()
        marks = {
            "removed": removals_in(contents.input),
            "kept_out": [mark for mark in held if mark not in sent],
            "sent_as_placeholder": sent,
        }
        return {fate: found for fate, found in marks.items() if found}

    def _governed(self, action: Recorded, step: Step, policies: dict[str, int]) -> Json:
        record, verb = self.actions, next(verb for verb, n in action.steps.items() if n == step.n)
        if verb == APPROVE:
            return self._approval(action)
        types = {type_.verb: type_ for type_ in (Interpreted, Resolved, Decided, Escalated, Dispatched, Settled)}
        match record.body(action, types[verb]) if verb in types else None:
            case Interpreted() as found:
                finder = {name: "the application" if name in found.declared else "tine" for name in found.basis}
                model = record.source_of(action)
                link = "which made this tool call" if found.call_id else "the latest before it; no call id was given"
                return {
                    "prompt": found.prompt,
                    "model_step": f"{model}, {link}" if model else "none was recorded",
                    "call_id": found.call_id,
                    "basis": {name: f"{basis}, says {finder[name]}" for name, basis in found.basis.items()},
                }
            case Resolved(name, args, state, invalid):
                return {"action": name, "arguments": args, "invalid": invalid} | _state(state)
            case Decided(policy, signals, decision, rule, reason):
                first = policies.setdefault(policy, step.n)
                text = policy if first == step.n else f"as in step {first}"
                facts = {"decision": decision, "rule": rule, "reason": reason, "signals": signals}
                return facts | {"policy": text, "policy_hash": blob_id(policy.encode(errors="replace"))}
            case Escalated() as found:
                answered = None if record.answer(action) else "none in this run"
                return {"reason": found.reason, "approver_keys": found.approvers, "answer": answered}
            case Dispatched(name, args):
                return {"action": name, "arguments": args, "handler_steps": action.handled}
            case Settled(result, error, events, state):
                before = record.body(action, Dispatched)
                moved = list(changes("state", before.state, state)) if before else []
                told = [f"{change.path}: {change}" for change in moved]
                sides = [{"path": c.path, "before": c.without("added"), "after": c.without("removed")} for c in moved]
                settled = {"result": result, "error": error, "events": events}
                return settled | {"state_changes": told, "changed": sides} | _state(state)
        return {}

    def _approval(self, action: Recorded) -> Json:
        answer = self.actions.answer(action)
        if not answer:
            return {}
        return {
            "approved": answer.approved,
            "by": answer.by,
            "when": answer.time,
            "why": answer.reason,
            "signed_with": answer.signer or "no key, so the name is only a claim",
            "bound_to": answer.action,
            "does_not_count": self.actions.objection(action),
        }


def _shallow(value: Any, room: int = 64) -> Any:
    """Turn what is nested deeper than `room` levels into text, because a renderer could not follow it."""
    if not isinstance(value, dict | list):
        return value
    if not room:
        return json.dumps(value)
    if isinstance(value, list):
        return [_shallow(item, room - 1) for item in value]
    return {name: _shallow(item, room - 1) for name, item in value.items()}


def _state(state: Any) -> Json:
    return {"state": state, "state_hash": blob_id(dumps(state))}


def _model(step: Step, contents: Contents, earlier: Iterable[tuple[int, Contents]]) -> Json:
    assert contents.answer and step._record.call
    answer, new = contents.answer, continuation(contents, earlier)
    settings = {name: value for name, value in contents.settings.items() if name != "model"}
    return {
        "model": step.model,
        "version": step._record.call.answered_by or "not reported",
        "endpoint": contents.request.target,
        "settings": f"as in step {new.since}" if settings and new.same_settings else settings,
        "continues": new.words,
        "messages": [_message(message) for message in new.messages],
        "reasoning": answer.reasoning,
        "answer": answer.text,
        "tool_calls": _tool_calls(answer.tool_calls),
        "provider_tools": answer.server_tools,
        "tokens": {name: count for name in TOKEN_COUNTS if (count := getattr(answer.usage, name)) is not None},
        "status": step.status if step.failed else None,
        "error": answer.error or failure_text(contents),
    }


def _call(step: Step, contents: Contents) -> Json:
    is_http = "://" in contents.request.target
    return {
        "request": f"{contents.request.method} {contents.request.target}" if is_http else None,
        "effect": step.effect or None,
        "sent" if is_http or step.kind == "file" else "given": _body(contents.input),
        "status": step.status,
        "documents": step.documents,
        "result": _body(contents.output),
        "error": failure_text(contents),
    }


def _body(data: bytes) -> Any:
    if is_binary(data):
        return f"{len(data):,} bytes of binary data, with the hash {blob_id(data)}"
    return decode_json(body_text(data))


def _message(message: Message) -> Json:
    fields = {"name": message.name, "text": message.text, "tool_calls": _tool_calls(message.tool_calls)}
    return {"role": message.role} | {name: value for name, value in fields.items() if value} | beside_text(message)


def _tool_calls(calls: Sequence[ToolCall]) -> list[Json]:
    return [{"name": call.name, "arguments": call.arguments, "id": call.id} for call in calls]
