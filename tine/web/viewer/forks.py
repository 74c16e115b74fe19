"""The routes that fork, rerun and replay. Only the local viewer has them, and none performs an effect."""

import secrets
import threading
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import reduce
from typing import Any, Literal
from urllib.parse import urlsplit

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from tine.api import Replay, RerunError, Run, Step
from tine.api.step import numbered
from tine.engine.builder import RunBuilder
from tine.errors import InputError, RefusedError, TineError
from tine.experiments.scheduler import expected
from tine.experiments.trials import Case, Trial, original_of
from tine.providers.translation import TARGETS, split_target
from tine.report import documents
from tine.report.viewer.edits import asked_from
from tine.report.viewer.runs import divergence
from tine.report.viewer.steps import row
from tine.runtime.cancellation import CURRENT, Cancellation
from tine.store.journal import JournalFile
from tine.store.store import Store
from tine.web.responses import HttpError, Page
from tine.web.viewer import fork_form
from tine.web.viewer.pages import Viewer
from tine.web.viewer.sign_in import Form

_SEALING_SECONDS = 10
_IN_A_PAGE = {
    "raise --max-cost above ": "try again with a budget above $",
    "leave out --max-cost": "try again with no budget",
    "--max-cost": "the budget",
    "write --model NAME": "fill in Model",
    "fork with --model": "fork again, and fill in Model",
    "; `tine show` lists the steps": "",
}


@dataclass
class BackgroundJob:
    verb: Literal["replay", "rerun"]
    run: Run
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    started: datetime = field(default_factory=datetime.now)
    ended: Replay | Run | TineError | None = None
    is_stopped: bool = False
    cancellation: Cancellation = field(default_factory=Cancellation)
    is_over: threading.Event = field(default_factory=threading.Event)

    def stop(self) -> None:
        """End the program, and wait until its steps are stored. An import has none: its one call is left to end."""
        if self.ended is None:
            self.is_stopped = True
            self.cancellation.cancel()
            self.is_over.wait(0 if self.run.manifest.imported else _SEALING_SECONDS)

    def steps(self) -> list[tuple[Step, bool]]:
        """Read a rerun's steps so far from its journal, each with whether it was kept from the parent."""
        store = Store(self.run.store_path)
        for path in sorted(store.journals.glob("*.journal"), reverse=True) if self.verb == "rerun" else ():
            with suppress(OSError, TineError), closing(JournalFile.join(path)) as journal:
                builder = RunBuilder(journal)
                if builder.begun and (lineage := builder.begun.header.lineage) and lineage.via == self.run.id:
                    return [(numbered(store, n, e.id, e.step), bool(e.kept)) for n, e in enumerate(builder.entries, 1)]
        return []


class Jobs:
    def __init__(self) -> None:
        self.by_id: dict[str, BackgroundJob] = {}
        self._lock = threading.Lock()

    def start(self, job: BackgroundJob, work: Callable[[], Replay | Run]) -> BackgroundJob:
        """Start a job, or return the same one if it is running, so that a second click does not pay twice."""

        def perform() -> None:
            CURRENT.set(job.cancellation)
            try:
                job.ended = work()
            except TineError as error:
                job.ended = error
            except Exception as error:
                job.ended = TineError(f"the {job.verb} failed: {error}", f"try `tine {job.verb}` in a terminal")
                raise
            finally:
                job.is_over.set()

        with self._lock:
            for other in self.by_id.values():
                if (other.verb, other.run, other.ended, other.is_stopped) == (job.verb, job.run, None, False):
                    return other
            self.by_id[job.id] = job
        threading.Thread(target=perform, daemon=False).start()  # The process waits, so that what was paid for is saved.
        return job

    @asynccontextmanager
    async def lifespan(self, _app: object) -> AsyncIterator[None]:
        """Stop the jobs with the viewer. Their programs are in groups of their own, which Ctrl-C does not reach."""
        yield
        for job in list(self.by_id.values()):
            job.cancellation.cancel()


def routes(viewer: Viewer, options: Mapping[str, Any]) -> APIRouter:
    """`options` are arguments of `Run.rerun`."""
    jobs, budgets = Jobs(), dict[str, float | None]()  # Another try starts from the budget of the last.
    router = APIRouter(lifespan=jobs.lifespan)

    def form_page(request: Request, run: Run, n: int, typed: dict[str, str], error: TineError | None = None) -> Page:
        values = {
            "fields": fork_form.fields_at(run, n),
            "typed": typed,
            "providers": TARGETS,
            "error": _reworded(error),
        }
        return Page(viewer.site(request).page("fork", run=run, row=row(run.step(n)), **values), 400 if error else 200)

    def job_of(id_: str) -> BackgroundJob:
        if id_ not in jobs.by_id:
            raise HttpError(404, "this viewer has no such replay or rerun", "what a rerun made is in the list of runs")
        return jobs.by_id[id_]

    @router.get("/runs/{name}/fork/{n}")
    def edit(request: Request, name: str, n: int) -> Page:
        return form_page(request, viewer.get(name), n, {})

    @router.post("/runs/{name}/fork/{n}")
    def fork(request: Request, name: str, n: int, form: Form) -> Response:
        run = viewer.get(name)
        try:
            given = fork_form.edits_of(fork_form.fields_at(run, n), form)
            asked = asked_from(run, n)
            if run.manifest.imported and not (asked and (asked.model or given.get("model"))):
                raise _lacking(asked)
            made = viewer.add(run.fork(n, **given))
        except (InputError, RefusedError) as error:
            return form_page(request, run, n, form, error)
        return RedirectResponse(f"/runs/{made.id}/rerun", 303)

    @router.get("/runs/{name}/rerun")
    def confirm_rerun(request: Request, name: str) -> Page:
        run = _a_fork(viewer.get(name))
        budget = budgets.get(run.id, options.get("max_cost"))
        return Page(viewer.site(request).page("rerun", run=run, budget=budget, **_forecast(run)))

    @router.post("/runs/{name}/rerun")
    def rerun(name: str, form: Form) -> Response:
        run = _a_fork(viewer.get(name))
        budgets[run.id] = budget = _budget(form.get("max_cost", ""))
        given = {**options, "trust": _consent(run, form), "max_cost": budget}
        job = jobs.start(BackgroundJob("rerun", run), lambda: viewer.add(run.rerun(**given)))
        return RedirectResponse(f"/jobs/{job.id}", 303)

    @router.get("/runs/{name}/replay")
    def confirm_replay(request: Request, name: str) -> Page:
        return Page(viewer.site(request).page("replay", run=viewer.get(name)))

    @router.post("/runs/{name}/replay")
    def replay(name: str, form: Form) -> Response:
        run = viewer.get(name)
        trust = _consent(run, form)
        viewer.replays[run.id] = job = jobs.start(BackgroundJob("replay", run), lambda: run.replay(trust=trust))
        return RedirectResponse(f"/jobs/{job.id}", 303)

    @router.post("/jobs/{id_}/stop")
    def stop(id_: str) -> Response:
        job_of(id_).stop()
        return RedirectResponse(f"/jobs/{id_}", 303)

    @router.get("/jobs/{id_}")
    def progress(request: Request, id_: str) -> Response:
        site, job = viewer.site(request), job_of(id_)
        ended = job.ended
        if job.is_stopped:
            paid = ended.run if isinstance(ended, RerunError) else ended if isinstance(ended, Run) else None
            return Page(site.page("verdict", job=job, found=None, replay=None, error=None, paid=paid))
        if ended is None:
            steps = job.steps()
            fresh = [row(step, read=False) for step, kept in steps if not kept]
            return Page(site.page("progress", job=job, kept=len(steps) - len(fresh), rows=fresh), 202)
        if isinstance(ended, Run):
            return RedirectResponse(f"/compare?a={ended.parent}&b={ended.id}", 303)
        replay, error = (ended, ended.refusal) if isinstance(ended, Replay) else (None, ended)
        found = documents.divergence(ended.divergence if isinstance(ended, Replay | RerunError) else None)
        values = {"replay": replay, "error": _reworded(error), "paid": getattr(error, "run", None)}
        return Page(site.page("verdict", job=job, found=found and divergence(site, job.run.id, found), **values))

    return router


def _lacking(asked: Step | None) -> InputError:
    if asked:
        return InputError(f"the file does not name the model of step {asked.n}", "fill in Model")
    return InputError("an import has no code, and no model is asked from here on", "fork at an earlier step")


def _reworded(error: TineError | None) -> TineError | None:
    """The library's advice names flags, where these pages have fields."""

    def reworded(text: str) -> str:
        return reduce(lambda so_far, pair: so_far.replace(*pair), _IN_A_PAGE.items(), text)

    return error and TineError(reworded(error.message), reworded(error.hint))


def _forecast(fork: Run) -> dict[str, Any]:
    """Guess what the rerun will ask for, from what the parent did after the fork point."""
    later = original_of(fork).steps[len(fork) :]
    later = [step for step in later if step.kind == "model"][:1] if fork.manifest.imported else later
    written = {edit.at for edit in fork.edits if edit.op == "result"}
    model = next((edit.value for edit in reversed(fork.edits) if edit.op == "model"), None)
    calls = [step for step in later if step.kind == "model" and step.n not in written]
    return {
        "calls": calls,
        "models": sorted({step.model or step.name for step in calls}) if model is None else [model],
        "hosts": sorted({urlsplit(step.target).netloc for step in calls} - {""}),
        "target": split_target(model or "")[0],
        "cost": expected(Trial(Case("", fork), [(calls[0].n, {"model": model})])).cost if calls else 0,
        "reads": [s for s in later if s.kind in ("http", "tool", "retrieval", "mcp", "process") and not s.effect],
        "effects": [step for step in later if step.effect],
    }


def _a_fork(run: Run) -> Run:
    if run.status != "forked":
        raise InputError(f"run {run.id[:12]} is no fork that waits for its rerun", "choose a step, and Fork here")
    return run


def _consent(run: Run, form: dict[str, str]) -> bool:
    if not (run.trusted or "trust" in form):
        raise RefusedError(f"run {run.id[:12]} was not recorded here", "read its command, and tick the box to run it")
    return "trust" in form


def _budget(text: str) -> float | None:
    try:
        return float(text) if text.strip() else None
    except ValueError:
        raise InputError(f"{text[:40]!r} is no budget", "give US dollars, such as 0.50") from None
