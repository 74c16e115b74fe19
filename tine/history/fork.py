"""A fork names its parent's first steps and a list of edits. It copies nothing and runs nothing."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from msgspec import UNSET

from tine.errors import InputError
from tine.history.context import earlier_messages
from tine.objects.codec import encode, parse_exact
from tine.objects.ids import Id, blob_id, short
from tine.objects.model import DECLARED_KINDS, FIRST_RULES, UNKNOWN_MODEL, Edit, Lineage, RunRecord, Step
from tine.providers import provider_of
from tine.providers.earlier_turns import ChangedTurn
from tine.providers.edits import answer_from, apply_edit, prompts, split_tool
from tine.store.source import ObjectSource
from tine.store.store import Batch, Store, check_ref, now


@dataclass(frozen=True)
class Edits:
    result: Any = UNSET
    tool_results: Mapping[str, Any] = field(default_factory=dict)
    model: str | None = None
    system: str | None = None
    prompt: str | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)
    earlier_turns: Sequence[ChangedTurn] = ()


def fork(
    store: Store, source: ObjectSource, run_id: Id, at: int, edits: Edits, name: str | None, move_head: bool = True
) -> Id:
    if name is not None:
        check_ref(name)
    run = source.run(run_id)
    if refusal := source.erasure_refusal(run_id, run):
        raise refusal
    base_id = run.base or run_id
    base = source.run(base_id) if run.base else run
    _check_range(base, base_id, at)
    editor = _Editor(source, base, at)
    made = list(editor.edits(edits))
    # A result that was rerun is in the steps by now. The other edits stay, because the code does not make them.
    kept = [edit for edit in run.edits if run.base or edit.op != "result"]
    editor.check_targets([edit for edit, _ in made], kept if run.base else ())
    start = min(at, len(run.steps) + 1)
    record = RunRecord(
        status="forked",
        created=now(),
        manifest=base.manifest,
        steps=base.steps[: start - 1],
        gaps=base.gaps,
        app=base.app,
        identity=base.identity,
        lineage=Lineage(base_id, start),
        edits=[*kept, *(edit for edit, _ in made)],
    )
    trusted = store.is_trusted(run_id)

    def add(batch: Batch) -> Id:
        for _, value in made:
            batch.put("blob", value)
        id_ = batch.put("run", encode(record))
        if trusted:
            batch.trust(id_)
        batch.point(["HEAD" if move_head else None, name], id_, f"fork of {short(run_id)} at {at}")
        return id_

    return store.copy_from(source, [run_id], add)


def _check_range(base: RunRecord, base_id: Id, at: int) -> None:
    # A run that was cut short can go on after its last step.
    last = len(base.steps) if base.status == "complete" else len(base.steps) + 1
    if not 1 <= at <= last:
        hint = f"choose from 1 to {last}; `tine show` numbers the steps" if last else "record a run that has steps"
        raise InputError(f"--at {at} is out of range: run {short(base_id)} has {len(base.steps)} steps", hint)


def _tool_of(step: Step) -> str | None:
    return step.name.removeprefix("tools/call ") if step.kind in DECLARED_KINDS else None


class _Editor:
    """Tries each edit on the recorded steps, so that a mistake shows now and not in the middle of a paid rerun."""

    def __init__(self, source: ObjectSource, base: RunRecord, at: int) -> None:
        self._source, self._base, self._at = source, base, at

    def edits(self, edits: Edits) -> Iterator[tuple[Edit, bytes]]:
        if edits.result is not UNSET:
            self._check_result(edits.result)
            yield self._edit("result", edits.result)
        # An edit of one result comes after that of all, and so wins.
        for name, value in sorted(edits.tool_results.items(), key=lambda pair: split_tool(pair[0])[1] is not None):
            tool, k = split_tool(name)
            # A tool that is a step of its own gives the value to the program. Any other is rewritten for the model.
            later = () if self._base.manifest.imported else self._steps(self._at)
            declared = any(_tool_of(step) == tool for step in later)
            if k is not None:
                self._check_number(tool, k, declared)
            name = tool if k is None else f"{tool}#{k}"
            if self._base.is_blank:  # No record tells which kind of tool it is.
                yield self._edit("tool", value, name)
            elif not declared:
                self._check_tool(tool)
            yield self._edit("tool" if declared else "tool-result", value, name)
        if edits.model is not None:
            if not edits.model.strip():
                raise InputError("the model's name is empty", "write --model NAME")
            yield self._edit("model", edits.model)
        if edits.system is not None:
            yield self._edit("system", edits.system)
        if edits.earlier_turns:
            yield self._edit("earlier-turns", edits.earlier_turns)
        if edits.prompt is not None:
            yield self._edit("prompt", edits.prompt, self._latest_prompt())
        for path, value in edits.fields.items():
            made = self._edit("set", value, path)
            self._check_field(made[0], value)
            yield made

    def check_targets(self, made: Sequence[Edit], pending: Sequence[Edit]) -> None:
        """Refuse an edit of model requests that none would get. `pending` are the edits that are not rerun yet."""
        may_ask_more = self._base.status != "complete" or any(e.op in ("result", "tool") for e in (*made, *pending))
        for edit in made:
            if may_ask_more or any(self._takes(step, edit) for step in self._steps(self._at)):
                continue
            hint = "fork at or before a model step that takes it; `tine show` lists the steps"
            if unknown := next((step for step in self._steps(self._at) if step.boundary == UNKNOWN_MODEL), None):
                hint = f"tine cannot read the format of {unknown.name}: change the code, or add a provider plugin"
            elif self._base.manifest.rules == FIRST_RULES:
                hint += ". An earlier tine knew fewer model APIs, so it may help to record the run again"
            raise InputError(f"--{edit.flag} has nothing to change from step {self._at} on", hint)

    def _takes(self, step: Step, edit: Edit) -> bool:
        """A request that cannot be read here, as without its plugin, is given the benefit of the doubt."""
        found = self._model_request(step) if edit.op == "system" else None
        return apply_edit(*found, edit, "", ()) is not None if found and found[2] else step.call is not None

    def _edit(self, op: Any, value: Any, name: str = "") -> tuple[Edit, bytes]:
        try:
            data = json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
        except (TypeError, ValueError) as error:
            raise InputError(f"the value of --{op} cannot be stored: {error}", "give JSON or UTF-8 text") from None
        return Edit(op, self._at, blob_id(data), name), data

    def _steps(self, first: int) -> Iterator[Step]:
        return map(self._source.step, self._base.steps[first - 1 :])

    def _model_request(self, step: Step) -> tuple[Any, str, Any] | None:
        if step.call and (provider := provider_of(step.call.api)):
            return provider, self._source.request(step).target, parse_exact(self._source.blob(step.input)) or {}
        return None

    def _next_model_request(self) -> tuple[Any, str, Any] | None:
        return next(filter(None, map(self._model_request, self._steps(self._at))), None)

    def _check_result(self, value: Any) -> None:
        step = next(self._steps(self._at), None)
        if step is None or step.kind in ("file", "state"):
            hint = "give --result to a call that was answered"
            raise InputError(f"step {self._at} observed nothing to replace", hint)
        if step.call and (provider := provider_of(step.call.api)):
            answer_from(provider, value, self._at)

    def _check_number(self, tool: str, k: int, is_declared: bool) -> None:
        if k < 1:
            raise InputError(f"{tool} has no result number {k}", f"the first is {tool}#1")
        calls = [n for n, step in enumerate(self._steps(1), 1) if is_declared and _tool_of(step) == tool]
        if k <= len(calls) and calls[k - 1] < self._at:
            n = calls[k - 1]
            raise InputError(f"{tool}#{k} is step {n}, which the fork keeps", f"fork at step {n} or earlier")

    def _check_tool(self, tool: str) -> None:
        known: set[str] = set()
        for step in self._steps(1):
            known.update(step.call.tool_calls if step.call else filter(None, [_tool_of(step)]))
            if tool in known:
                return
        if found := self._next_model_request():
            provider, _, document = found
            known.update(provider.tools(document), (m.name for m in provider.messages(document) if m.name))
        if tool not in known:
            names = ", ".join(get_close_matches(tool, known, 8, 0)) or "none"
            raise InputError(f"this run has no tool named {tool!r}", f"its tools are: {names}")

    def _latest_prompt(self) -> str:
        found = self._next_model_request()
        named = found and prompts(found[0], found[2])
        if named:
            return named[-1][0]
        asked = next((step for step in self._steps(self._at) if step.call), None)
        for message in reversed(earlier_messages(self._source, asked) if asked else ()):  # A log holds it only once.
            if message.role == "user":
                return short(blob_id(message.text.encode()))
        hint = "fork at or before a model step whose request holds the prompt"
        raise InputError(f"there is no user message to replace from step {self._at} on", hint)

    def _check_field(self, edit: Edit, value: Any) -> None:
        if edit.name == "stream":
            raise InputError("cannot set 'stream': the code would not understand the answer", "change it in the code")
        if found := self._next_model_request():
            apply_edit(*found, edit, value, ())
