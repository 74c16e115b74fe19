"""Steps as the viewer shows them: as rows of a timeline, with the graph of their lanes, and one at a time in full."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import accumulate, islice
from typing import Any

from tine.api import Run, Step
from tine.api.audit.account import StepDescriber
from tine.api.bodies import body_text, is_binary, new_messages
from tine.api.browse import abridged, step_describer
from tine.errors import IntegrityError
from tine.history.abridger import Abridger
from tine.history.changes import Change, changes
from tine.history.contents import Contents, decode_json, plain_json
from tine.history.context import continues
from tine.objects.model import NOT_PERFORMED
from tine.providers.base import Message
from tine.providers.wire import mapping
from tine.report.runs import columns
from tine.report.text import value
from tine.report.viewer import tools
from tine.report.viewer.provider_tools import may_have_calls, provider_calls

SHORT = 200  # For a run of more steps, a page reads no request, price or hash until it is asked to.
_ROW, _ASIDE, _COLUMN = 46, 24, 16  # These are pixels. The stylesheets give rows the same heights.
_IN_GIST = {"interpret": "prompt", "resolve": "args", "dispatch": "args", "settle": "result"}
_RIVALS = 4  # A conversation may go on from any of this many earlier model steps.
_MAX_NEW = 40
_MAX_BODY = 200_000
_IN_THE_HEADING = ("effect", "origin", "called_at", "erased", "status", "documents", "state_changes")


@dataclass(frozen=True)
class ToolRow:
    """A tool call that is no step of its own."""

    name: str
    place: int | None = None  # Among the calls of its answer. One that the provider ran has none.


@dataclass(frozen=True)
class StepRow:
    step: Step
    look: str  # It is the origin of the step, or "erased" or "blocked".
    gist: str
    tools: Sequence[ToolRow] = ()

    @property
    def failed(self) -> bool:
        return self.step.failed and self.look != "blocked"


@dataclass(frozen=True)
class Timeline:
    rows: Sequence[StepRow]
    nodes: Sequence[tuple[int, int]]
    edges: str  # An SVG path.
    bars: Sequence[tuple[float, float]]  # Where each step starts and how long it takes, in percent.
    width: int
    height: int
    seconds: float
    trunk: str  # The lane that needs no label.


def row(step: Step, *, read: bool = True) -> StepRow:
    refused = step.error == NOT_PERFORMED or (step.kind == "policy" and step.name.startswith("deny "))
    gist = "calls " + ", ".join(step.tool_calls) if step.tool_calls else step.error or str(step.status or "")
    with suppress(IntegrityError, RecursionError):  # The step's own pane says what is damaged.
        if step.kind == "approval" and (answer := _fields(step.body("output"))).get("by"):
            refused = not answer.get("approved")
            gist = f"{'refused' if refused else 'approved'} by {answer['by']}"
        elif read and not (step.tool_calls or step.error or step.erased):
            gist = _gist(step) or gist
    return StepRow(step, "erased" if step.erased else "blocked" if refused else step.origin, gist)


def _fields(body: bytes | None) -> dict[str, object]:
    return mapping(plain_json(body or b""))


def _gist(step: Step) -> str:
    if step.answer:
        return step.answer.error or step.answer.text
    if step.kind == "retrieval":
        return ", ".join("{id} @ {version}".format(**document) for document in step.documents)
    if step.kind in ("action", "policy", "approval"):
        return value(_fields(step.body("input")).get(_IN_GIST.get(step.name.split(" ")[0], "reason")) or "")
    return body_text(step.body("input") or b"")[:400] if step.kind in ("tool", "mcp", "state") else ""


def _tool_rows(run: Run, step: Step, declared: set[str]) -> list[ToolRow]:
    provided = []
    with suppress(IntegrityError, RecursionError):
        if step.kind == "model" and (len(run) <= SHORT or may_have_calls(step)):
            provided = [ToolRow(call.name) for call in provider_calls(step)]
    return [*provided, *(ToolRow(name, place) for place, name in enumerate(step.tool_calls) if name not in declared)]


def timeline(run: Run) -> Timeline:
    steps = run.steps
    held = columns(steps)
    declared = tools.declared(run)
    rows = [replace(row(step, read=len(steps) <= SHORT), tools=_tool_rows(run, step, declared)) for step in steps]
    tops = list(accumulate((_ROW + _ASIDE * len(each.tools) for each in rows), initial=0))
    nodes = [(_COLUMN * (held[n].index(step.lane) + 1), tops[n] + _ROW // 2) for n, step in enumerate(steps)]
    spans = list(_spans(steps, (run.forked_at or 1) - 1))
    whole = max((start + seconds for start, seconds in spans), default=0)
    bars = [(round(98 * at / (whole or 1), 1), round(2 + 98 * took / (whole or 1), 1)) for at, took in spans]
    width, trunk = max((x for x, _ in nodes), default=0) + _COLUMN, held[0][0] if held else None
    edges = "".join(_edges(steps, nodes))
    return Timeline(rows, nodes, edges, bars, width, height=tops[-1], seconds=whole, trunk=trunk or "")


def _spans(steps: Sequence[Step], kept: int) -> Iterator[tuple[float, float]]:
    """Yield each step's start and length. A rerun goes on where its shared prefix ends, whenever it was made."""
    end = 0.0
    for part in (steps[:kept], steps[kept:]):
        offset, first = end, min((step.started for step in part if step.started), default=0)
        for step in part:
            start = offset + (step.started - first) if step.started else end
            end = max(end, start + step.seconds)
            yield start, step.seconds


def _edges(steps: Sequence[Step], nodes: Sequence[tuple[int, int]]) -> Iterator[str]:
    """An edge leaves for a side lane just below its parent, and comes back just above its child."""
    places = {step.id: node for step, node in zip(steps, nodes, strict=True)}
    latest: dict[str, str] = {}
    for step, (x, y) in zip(steps, nodes, strict=True):
        before, latest[step.lane] = latest.get(step.lane, ""), step.id
        for from_x, from_y in filter(None, map(places.get, dict.fromkeys([before, *step.parents]))):
            top = from_y if x > from_x else y - _ROW
            bend = f"V{top}C{from_x} {top + _ROW // 2} {x} {top + _ROW // 2} {x} {top + _ROW}" if x != from_x else ""
            yield f"M{from_x} {from_y}{bend}V{y}"


@dataclass(frozen=True)
class Detail:
    row: StepRow
    after: Sequence[int]
    contents: Contents | None = None
    new: Sequence[Message] = ()
    since: int | None = None  # The step that the messages are new since, or that held the state before.
    earlier: int | None = 0  # How many other messages the model saw. It is None if they were not counted.
    same_settings: bool = False
    facts: dict[str, Any] = field(default_factory=dict)
    changes: Sequence[Change] = ()
    damage: IntegrityError | None = None


class StepReader:
    """Reads steps for one page. It shows `room` bytes of bodies, as all would grow with the square of the run."""

    def __init__(self, run: Run, room: int = 8 << 20) -> None:
        self._run, self._room = run, room
        abridgers = defaultdict[str, Abridger](Abridger)
        self._abridged = lru_cache(_RIVALS + 1)(lambda n: abridged(run.step(n), abridgers[run.step(n).lane]))
        self._whole = lru_cache(_RIVALS + 1)(lambda n: run.step(n).contents())
        self._numbers = {id_: n for n, id_ in enumerate(run.step_ids, 1)}

    def detail(self, n: int, *, whole: bool = False) -> Detail:
        """With `whole`, a model step has all of its new messages, and not only the latest."""
        step = self._run.step(n)
        found = Detail(row(step), sorted(filter(None, map(self._numbers.get, step.parents))))
        try:
            if going_on := self._going_on(found):
                return going_on
            contents = self._contents(n)
            found = replace(found, contents=contents)
            return self._conversation(found, contents, whole) if contents.answer else self._call(found, contents)
        except IntegrityError as error:
            return replace(found, contents=None, damage=error)

    def results(self, step: Step) -> list[Message]:
        """Return the results of those of a step's tool calls that have no step of their own."""
        with suppress(IntegrityError):
            undeclared = set(step.tool_calls) - self._declared
            if undeclared and (asked := tools.next_request(self._run, step)):
                (_, known_cut), (contents, cut) = self._abridged(step.n), self._abridged(asked.n)
                messages = (contents if cut is known_cut else self._contents(asked.n)).messages
                return [result for result in tools.results_in(messages, step) if result.name in undeclared]
        return []

    def excerpt(self, body: bytes) -> tuple[str, int]:
        """Return the start of a body, and how many bytes are left out."""
        shown = b"" if is_binary(body) else body[: min(_MAX_BODY, self._room)]
        self._room -= len(shown)
        return body_text(shown), len(body) - len(shown)

    def _contents(self, n: int) -> Contents:
        found, cut = self._abridged(n) if self._run.step(n).answer else (None, b"")
        return self._whole(n) if cut or not found else found

    def _going_on(self, found: Detail) -> Detail | None:
        """Compare only the ends of a long request and of the one before it in its lane."""
        step = found.row.step
        if not (step.answer and (last := next((s for s in self._before(step) if s.lane == step.lane), None))):
            return None
        (known, known_cut), (contents, cut) = self._abridged(last.n), self._abridged(step.n)
        if not (cut and cut is known_cut and known.answer and contents.answer) or continues(contents.request):
            return None
        new = new_messages(contents, [(last.n, known)])
        same = new.same_settings
        return replace(found, contents=contents, new=new.messages, since=new.since, earlier=None, same_settings=same)

    def _conversation(self, found: Detail, contents: Contents, whole: bool) -> Detail:
        if continues(contents.request):
            return replace(found, new=contents.messages, earlier=None)
        rivals = islice(self._before(found.row.step), _RIVALS)
        new = new_messages(contents, ((other.n, self._contents(other.n)) for other in rivals))
        shown = new.messages if whole else new.messages[-_MAX_NEW:]
        earlier = len(contents.messages) - len(shown)
        return replace(found, new=shown, since=new.since, earlier=earlier, same_settings=new.same_settings)

    def _call(self, found: Detail, contents: Contents) -> Detail:
        step = found.row.step
        [entry] = self._describer.entries([step])
        found = replace(found, facts={k: v for k, v in entry.details.items() if k not in _IN_THE_HEADING})
        if step.kind == "state" and (last := next((s for s in self._before(step) if s.name == step.name), None)):
            old, new = (decode_json(side.input.decode(errors="replace")) for side in (last.contents(), contents))
            return replace(found, since=last.n, changes=list(changes(step.name, old, new)))
        return found

    def _before(self, step: Step) -> Iterator[Step]:
        """Yield the earlier steps of the same kind, latest first."""
        return (other for other in map(self._run.step, range(step.n - 1, 0, -1)) if other.kind == step.kind)

    @cached_property
    def _declared(self) -> set[str]:
        return tools.declared(self._run)

    @cached_property
    def _describer(self) -> StepDescriber:
        return step_describer(self._run)
