"""What `--json` prints. These keys are part of the interface."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict as fields_of

from tine.api import Diff, Replay, Run, Step
from tine.api.bodies import lossless
from tine.api.browse import outcome_label
from tine.api.results import Check
from tine.api.step import total_cost
from tine.history.changes import Change
from tine.objects.codec import Value
from tine.objects.model import usage_fields
from tine.providers.base import beside_text
from tine.providers.wire import decode_json
from tine.store.store import RefMove

if TYPE_CHECKING:
    from tine.api.stats import Group
    from tine.engine.divergence import Divergence

Json = dict[str, Any]


def entry(run: Run) -> Json:
    return {
        "run": run.id,
        "status": run.status,
        "created": run.created.isoformat(),
        "app": run.app,
        "session": run.session,
        "user": run.user,
        "tags": run.tags,
        "title": run.title,
        "outcome": decode_json(outcome_label(run) or "null"),
        "command": list(run.manifest.command),
        "step_count": len(run),
        "parent": run.parent,
        "forked_at": run.forked_at,
        "rerun_of": run.rerun_of,
        "resumed": run.resumed,
    }


def stats(groups: "Iterable[Group]") -> Json:
    return {"groups": [vars(group) | {"usage": usage_fields(group.usage)} for group in groups]}


def session(runs: Sequence[Run]) -> Json:
    spent = [step for run in runs for step in run.steps if step.origin == "live"]
    return {"session": runs[0].session, "runs": [*map(show, runs)], "cost": total_cost(spent)}


def coverage(run: Run) -> Json:
    return {
        "complete": run.coverage.complete,
        "gaps": [fields_of(gap) for gap in run.coverage.gaps],
        "boundaries": run.coverage.boundaries,
        "source": run.coverage.source,
        "housekeeping": run.coverage.housekeeping,
        "background": run.background,
    }


def recorded(run: Run) -> Json:
    return entry(run) | {"root": run.root, "exit_code": run.outcome.exit_code, "coverage": coverage(run)}


def forked(run: Run) -> Json:
    return entry(run) | {"edits": [asdict(edit) for edit in run.edits]}


def _with_defaults(value: Any) -> Any:
    """Return a stored value as plain data, with the fields that storage leaves out."""
    value = fields_of(value) if isinstance(value, Value) else value
    if isinstance(value, dict):
        return {name: _with_defaults(item) for name, item in value.items()}
    return [*map(_with_defaults, value)] if isinstance(value, list | tuple) else value


def show(run: Run) -> Json:
    return forked(run) | {
        "root": run.root,
        "steps": [step(each) for each in run.steps],
        "usage": usage_fields(run.usage),
        "cost": run.cost,
        "coverage": coverage(run),
        "outcome": asdict(run.outcome),
        "manifest": _with_defaults(run.manifest),
        "experiments": [{"id": each.id, "name": each.name, "kind": each.kind} for each in run.experiments],
    }


def step(step: Step) -> Json:
    names = ("n", "id", "parents", "lane", "kind", "name", "effect", "origin", "status", "error", "site", "seconds")
    document = {name: getattr(step, name) for name in names} | _source(step) | {"erased": step.erased}
    if step.usage:
        usage = usage_fields(step.usage)
        document |= {"model": step.model, "tool_calls": step.tool_calls, "usage": usage, "cost": step.cost}
    return document | ({"documents": step.documents} if step.kind == "retrieval" else {})


def _source(step: Step) -> Json:
    source = step.source and fields_of(step.source)
    made_up = {"made_up": step.made_up, "simulated_by": step.simulated_by}
    return {"source": source, "simulated": step.origin == "simulated"} | made_up


def show_step(run: Run, shown: Step) -> Json:
    contents = shown.contents()
    response = contents.response
    details: Json = {
        "request": fields_of(contents.request) | _body(contents.input),
        "response": {"status": response.status or None, "headers": response.headers, "partial": response.partial},
    }
    details["response"] |= {"failure": response.failure and fields_of(response.failure)} | _body(contents.output)
    if contents.answer:
        answer = asdict(contents.answer) | {"usage": usage_fields(contents.answer.usage)}
        messages = [asdict(message) | beside_text(message) for message in contents.messages]
        details |= {"messages": messages, "settings": contents.settings, "answer": answer}
    return {"run": run.id} | step(shown) | details


def _body(body: bytes) -> Json:
    text, base64 = lossless(body)
    return {"body": text} if base64 is None else {"body": None, "body_base64": base64}


def _effect(step: Step) -> Json:
    return {"n": step.n, "kind": step.kind, "name": step.name, "performed": step.origin == "live"} | _source(step)


def differences(changes: Iterable[Change]) -> list[Json]:
    return [{"path": change.path, "text": str(change), "parts": change.parts} for change in changes]


def divergence(found: "Divergence | None") -> Json | None:
    if found is None:
        return None
    return {
        "step": found.step,
        "reason": found.reason,
        "site": found.site,
        "cause": found.cause,
        "changed": [
            {key: value for key, value in asdict(changed).items() if value or key != "lines"}
            for changed in found.changed
        ],
        "diff": differences(found.diff),
        "hint": found.hint or None,
    }


def replay(run: Run, result: Replay) -> Json:
    return {
        "run": run.id,
        "verdict": result.verdict,
        "root": result.root,
        "served": len(result.steps),
        "effects": [_effect(step) for step in result.effects],
        "divergence": divergence(result.divergence),
        "enforcement": result.enforcement,
        "notes": result.notes,
    }


def check(run: Run, result: Check) -> Json:
    refusal = result.replay.refusal and str(result.replay.refusal)
    return replay(run, result.replay) | {"ok": result.ok, "proposed": result.proposed, "refusal": refusal}


def rerun(run: Run) -> Json:
    receipt = run.receipt
    assert receipt
    names = ("cached", "live", "simulated", "edited", "enforcement", "notes")
    details = {
        "effects": [_effect(step) for step in receipt.effects],
        "cost": {"saved": receipt.saved, "spent": receipt.spent},
        "steps": [step(each) for each in receipt.steps],
    }
    return recorded(run) | {name: getattr(receipt, name) for name in names} | details


def diff(result: Diff) -> Json:
    def side(run: Run) -> Json:
        return {"run": run.id, "status": run.status, "usage": usage_fields(run.usage), "cost": run.cost}

    return {
        "same": result.same,
        "first_difference": result.first_difference,
        "shared": result.shared,
        "a": side(result.a),
        "b": side(result.b),
        "steps": [vars(step) | {"changes": differences(step.changes)} for step in result.steps],
        "outcome": differences(result.outcome),
    }


def reflog(moves: list[RefMove]) -> Json:
    return {"moves": [fields_of(move) for move in moves]}
