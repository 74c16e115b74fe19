"""The viewer's state, and its pages that run no code."""

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from fastapi import APIRouter, Request, Response
from fastapi import Query as Parameter
from fastapi.responses import RedirectResponse
from jinja2 import UndefinedError

from tine.api import Diff, Experiment, Run
from tine.api.browse import Catalogue, turns
from tine.api.filters import query_of, tags_of
from tine.errors import InputError, IntegrityError
from tine.experiments.monitor import HISTORY
from tine.history.contents import decode_json
from tine.history.search import Query
from tine.objects.model import Status
from tine.report import audit, experiment_files
from tine.report.text import dollars
from tine.report.viewer import experiments, previews, runs
from tine.report.viewer.site import Site
from tine.report.viewer.steps import StepReader
from tine.web.responses import HttpError, Page
from tine.web.runs import find_run
from tine.web.viewer.sign_in import Form, check_origin, cookie_of

_WITHIN = {"hour": 1, "day": 24, "week": 7 * 24, "month": 31 * 24}
_FILTERS = ("text", "app", "model", "status", "outcome", "within", "until", "session", "user", "tag", "sort")
_RUNS, _EXPERIMENTS = 60, 30  # A page lists this many.
_TURNS = 1000
_ORDERS = {
    "created": "Oldest first",
    "-duration": "Slowest first",
    "duration": "Quickest first",
    "-cost": "Dearest first",
    "cost": "Cheapest first",
    "-errors": "Most errors",
    "errors": "Fewest errors",
    "-steps": "Most steps",
    "steps": "Fewest steps",
}
_SEARCH_SECONDS = 0.15
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, UndefinedError, InputError, IntegrityError)
_Place = int | Literal["transcript", "start", "end"]


@dataclass
class Viewer:
    catalogue: Catalogue
    place: str = ""
    local: bool = False
    replays: dict[str, Any] = field(default_factory=dict)  # The latest replay that this viewer made of each run.
    notes: dict[str, Sequence[str]] = field(default_factory=dict)  # The notes of each rerun that it made.

    def site(self, request: Request) -> Site:
        root, signed_in = request.scope.get("root_path", ""), not self.local and bool(cookie_of(request))
        may_label = self.local or "write" in request.state.scopes
        return Site(root, self.place, self.local, self.catalogue.find, signed_in=signed_in, may_label=may_label)

    def get(self, name: str) -> Run:
        return find_run(self.catalogue, name)

    def add(self, run: Run) -> Run:
        self.notes[run.id] = run.receipt.notes if run.receipt else ()
        self.catalogue.add(run)
        return run


def routes(viewer: Viewer) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    for add in (_runs, _parts, _lists, _experiments):
        add(router, viewer)
    return router


def _runs(router: APIRouter, viewer: Viewer) -> None:
    def run_page(request: Request, name: str, at: int | str | None) -> Page:
        run = viewer.get(name)
        known = {"names": viewer.catalogue.names().get(run.id, []), "replayed": viewer.replays.get(run.id)}
        return Page(runs.run_page(viewer.site(request), run, at, **known))

    @router.get("/")
    def index(request: Request, cursor: Annotated[str, Parameter(pattern="^([0-9a-f]{80})?$")] = "") -> Page:
        given = _given(request)
        values: dict[str, Any] = {"given": given, "cursor": cursor, "reached": None}
        values |= {"names": viewer.catalogue.names(), "statuses": get_args(Status), "spans": _WITHIN, "orders": _ORDERS}
        site, query = viewer.site(request), _query(given)
        if "sort" not in given:
            found, after = viewer.catalogue.search(query, cursor=cursor, limit=_RUNS, seconds=_SEARCH_SECONDS)
            values["reached"] = after and datetime.fromtimestamp(int(after[:16], 16) / 1e6, UTC)
        elif given["sort"] in _ORDERS:
            seconds = _patience(request)
            found, after = viewer.catalogue.sorted(query, given["sort"], cursor=cursor, limit=_RUNS, seconds=seconds)
        else:
            raise InputError("runs cannot be sorted by that", f"choose one of {', '.join(_ORDERS)}")
        return Page(runs.list_page(site, found, is_sorted="sort" in given, after=after, **values))

    @router.get("/runs/{name}")
    def run(request: Request, name: str) -> Page:
        return run_page(request, name, None)

    @router.get("/runs/{name}/steps/{at}")
    def step(request: Request, name: str, at: _Place) -> Page:
        return run_page(request, name, at)

    @router.get("/runs/{name}/session")
    def session(request: Request, name: str) -> Page:
        if not (id_ := viewer.get(name).session):
            raise HttpError(404, "this run is in no session", "its own transcript is on its page")
        found, more = viewer.catalogue.search(Query(session=id_), cursor="", limit=_TURNS, seconds=60)
        return Page(viewer.site(request).page("session", runs=turns(found[::-1]), more=more))

    @router.get("/runs/{name}/audit")
    def account(name: str) -> Response:
        return Response(audit.html(viewer.get(name).audit()).encode(errors="backslashreplace"), media_type="text/html")

    @router.get("/compare")
    def compare(
        request: Request, a: str = "", b: str = "", limit: Annotated[int, Parameter(ge=1, le=10**9)] = runs.PAIRS
    ) -> Page:
        names = [a, b] if a or b else request.query_params.getlist("run")[::-1]
        if len(names) != 2 or not all(names):
            raise InputError("a comparison takes two runs", "tick two in the list of runs")
        diff = Diff(*map(viewer.get, names))
        return Page(runs.diff_page(viewer.site(request), diff, limit, viewer.notes.get(diff.b.id, ())))


def _parts(router: APIRouter, viewer: Viewer) -> None:
    """Add the routes of what a page loads only on demand."""

    @router.get("/runs/{name}/parts/{part}")
    def of_run(request: Request, name: str, part: Literal["cost", "verification", "edits", "timeline"]) -> Page:
        return Page(viewer.site(request).page("part", part=part, run=viewer.get(name)))

    @router.get("/runs/{name}/edits/{k}")
    def edit(request: Request, name: str, k: int) -> Page:
        return Page(viewer.site(request).page("part", part="edit", run=viewer.get(name), k=k))

    @router.get("/runs/{name}/errors/{start}")
    def errors(request: Request, name: str, start: int) -> Page:
        return Page(viewer.site(request).page("part", part="errors", run=viewer.get(name), start=max(start, 1)))

    @router.get("/runs/{name}/transcript")
    def transcript(request: Request, name: str, start: Annotated[int, Parameter(ge=1)] = 1, after: str = "") -> Page:
        values = {"run": viewer.get(name), "start": start, "after": viewer.get(after) if after else None}
        return Page(viewer.site(request).page("part", part="transcript", **values))

    @router.get("/runs/{name}/steps/{at}/parts/{part}")
    def of_step(request: Request, name: str, at: _Place, part: Literal["pane", "held", "messages", "bytes"]) -> Page:
        run = viewer.get(name)
        part = part if isinstance(at, int) else "pane"
        return Page(viewer.site(request).page("part", part=part, run=run, at=at, reader=StepReader(run)))

    @router.get("/runs/{name}/steps/{n}/{what}")
    def download(name: str, n: int, what: Literal["input", "output", "proof"]) -> Response:
        run = viewer.get(name)
        if what == "proof":
            with tempfile.TemporaryDirectory() as folder:
                run.prove(n, Path(folder, what))
                data: bytes | None = Path(folder, what).read_bytes()
        else:
            data = run.step(n).body(what)
        if data is None:
            raise HttpError(410, f"the {what} of step {n} is erased", "the rest of the run still verifies")
        file = f"{run.id[:12]}-{n}-{what}.{'json' if what == 'proof' else 'bin'}"
        return Response(data, 200, {"content-disposition": f"attachment; filename={file}"}, "application/octet-stream")


def _lists(router: APIRouter, viewer: Viewer) -> None:
    """Add the overview, what the rows of lists load, and labelling."""

    @router.get("/runs/{name}/previews/{part}")
    def preview(
        request: Request, name: str, part: Literal["title", "labels", "figures", "input", "answer"], text: str = ""
    ) -> Page:
        return Page(viewer.site(request).page("preview", part=part, run=viewer.get(name), text=text, previews=previews))

    @router.get("/overview")
    def overview(request: Request) -> Page:
        given = {name: text for name, text in _given(request).items() if name not in ("text", "within", "sort")}
        query = _query({"until": date.today().isoformat()} | given | {"within": "month"})
        last = date.fromisoformat(given["until"]) if "until" in given else date.today()
        dates = [last - timedelta(back) for back in reversed(range(_WITHIN["month"] // 24))]
        days = viewer.catalogue.daily(query, dates, seconds=_patience(request))
        return Page(viewer.site(request).page("overview", days=days, dates=dates, given=given))

    @router.post("/runs/{name}/labels")
    def label(request: Request, name: str, form: Form) -> Response:
        check_origin(request)
        run, key, text = viewer.get(name), form.get("key", "").strip(), form.get("value", "").strip()
        if not (key and text):
            raise InputError("a label needs a key and a value", "go back, and fill in both")
        run.label(**{key: decode_json(text)})
        return RedirectResponse(f"{viewer.site(request).root}/runs/{run.id}", 303)


def _experiments(router: APIRouter, viewer: Viewer) -> None:
    repo = viewer.catalogue.repo

    def entry(experiment: Experiment) -> tuple[str, str, int, str] | None:
        with suppress(*_MALFORMED):
            results, summary = experiment.results, experiment.summary
            cost = dollars(summary["cost"]) if "spent" in results else "offline"
            return *experiments.verdict(results), summary["trials"], cost
        return None

    @router.get("/experiments")
    def index(request: Request, before: str = "") -> Page:
        found = repo.experiments()
        found = found[next((n for n, each in enumerate(found, 1) if each.id == before), 0) :]
        entries = {each: entry(each) for each in found[:_EXPERIMENTS]}
        after = found[_EXPERIMENTS - 1].id if len(found) > _EXPERIMENTS else None
        return Page(viewer.site(request).page("experiments/index", entries=entries, after=after))

    @router.get("/experiments/{name:path}")
    def experiment(request: Request, name: str) -> Page:
        with suppress(*_MALFORMED):
            found = repo.experiment(name)
            if viewer.local:  # A server opens no file that a pushed experiment names.
                viewer.catalogue.open_suite(found.results)
            return Page(experiments.page(viewer.site(request), found.results, found))
        raise HttpError(404, f"no experiment named {name[:80]!r} can be read", "run it again")

    @router.get("/monitor")
    def monitor(request: Request) -> Page:
        checks = experiment_files.monitor_checks(repo.path / HISTORY)
        return Page(experiments.monitor_page(viewer.site(request), checks))


def _patience(request: Request) -> float:
    """Return how long the index may catch up. Nobody waits for the requests that a page then makes by itself."""
    return 0.1 if "text/html" in request.headers.get("accept", "") else 1


def _given(request: Request) -> dict[str, str]:
    return {name: text for name in _FILTERS if (text := request.query_params.get(name, "").strip())}


def _query(given: dict[str, str]) -> Query:
    """`until` is the last day, and `within` counts back from its end."""
    try:
        until = datetime.combine(date.fromisoformat(given["until"]), time.max) if "until" in given else None
        since = (until or datetime.now()) - timedelta(hours=_WITHIN[given["within"]]) if "within" in given else None
    except (ValueError, KeyError, OverflowError):
        hint = f"`until` is a date such as 2026-12-01, and `within` is one of {', '.join(_WITHIN)}"
        raise InputError("that is no span of time", hint) from None
    app, status, outcome, model, text = map(given.get, ("app", "status", "outcome", "model", "text"))
    tags = tags_of([given["tag"]] if "tag" in given else [])
    return query_of(app, since, until, status, outcome, model, text, given.get("session"), given.get("user"), tags)
