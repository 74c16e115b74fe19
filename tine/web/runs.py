"""The JSON API over runs. It only reads, and executes no recorded command and no user's code."""

from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Depends, Response
from fastapi import Query as Parameter

from tine.api import Run, diff
from tine.api.browse import Catalogue
from tine.api.filters import query_of, tags_of
from tine.objects.model import Status
from tine.report import actions, audit, documents, verification
from tine.web.responses import HttpError, JsonResponse

_SEARCH_SECONDS = 2.0
_POLICY_SECONDS = 10.0
_WHAT_IF = "Another policy, in TOML, to see which decisions it would change."


def find_run(catalogue: Catalogue, name: str) -> Run:
    ids = catalogue.ids_named(name)
    if len(ids) != 1:
        message = f"{name[:80]!r} is ambiguous" if ids else f"no run is named {name[:80]!r}"
        raise HttpError(400 if ids else 404, message, "take its id from the list of runs")
    return catalogue.get(ids[0])


def _filters(
    app: str | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    status: Status | None = None,
    outcome: Annotated[str | None, Parameter(description="What `tine.outcome` was given.")] = None,
    model: str | None = None,
    text: Annotated[str | None, Parameter(description="In what was said, in any case.")] = None,
    session: str | None = None,
    user: str | None = None,
    tag: Annotated[list[str] | None, Parameter(description="NAME=VALUE.")] = None,
) -> dict[str, Any]:
    chosen = {"app": app, "since": since, "until": until, "status": status, "outcome": outcome, "model": model}
    return chosen | {"text": text, "session": session, "user": user, "tags": tags_of(tag or ())}


def routes(catalogue: Catalogue) -> APIRouter:
    router = APIRouter(prefix="/api", tags=["runs"])

    @router.get("/runs")
    def list_runs(
        filters: Annotated[dict[str, Any], Depends(_filters)],
        limit: Annotated[int, Parameter(ge=1, le=1000)] = 50,
        cursor: Annotated[str, Parameter(pattern="^([0-9a-f]{80})?$", description="`next` of the last page.")] = "",
    ) -> JsonResponse:
        """Lists and searches, newest first: `runs`, and `next`, which is null on the last page."""
        catalogue.recover()
        runs, after = catalogue.search(query_of(**filters), cursor=cursor, limit=limit, seconds=_SEARCH_SECONDS)
        return JsonResponse({"runs": [*map(documents.entry, runs)], "next": after})

    @router.get("/stats")
    def stats(filters: Annotated[dict[str, Any], Depends(_filters)], by: str) -> JsonResponse:
        """As `tine stats --json`."""
        return JsonResponse(documents.stats(catalogue.repo.stats(by=by, **filters)))

    @router.get("/refs")
    def list_refs() -> JsonResponse:
        """`refs`: the run of each name."""
        return JsonResponse({"refs": catalogue.repo.refs()})

    @router.get("/diff")
    def diff_runs(a: str, b: str) -> JsonResponse:
        """As `tine diff --json`."""
        return JsonResponse(documents.diff(diff(find_run(catalogue, a), find_run(catalogue, b))))

    @router.get("/runs/{run:path}/steps/{n}")
    def show_step(run: str, n: int) -> JsonResponse:
        """As `tine show --step N --json`."""
        found = find_run(catalogue, run)
        return JsonResponse(documents.show_step(found, found.step(n)))

    @router.get("/runs/{run:path}/verify")
    def verify(run: str) -> JsonResponse:
        """Reads every byte, and checks hashes and signatures. It evaluates nothing. As `tine verify --json`."""
        return JsonResponse(verification.document(find_run(catalogue, run).verify()))

    @router.get("/runs/{run:path}/audit")
    def audit_run(run: str, step: int | None = None, format: Literal["json", "html", "markdown"] = "json") -> Response:
        """An account of what was recorded, as `tine audit`."""
        account = find_run(catalogue, run).audit(step)
        if format == "json":
            return JsonResponse(audit.document(account))
        return Response(audit.rendered(account, format).encode(errors="backslashreplace"), media_type=f"text/{format}")

    @router.post("/runs/{run:path}/replay")
    def replay(run: str, policy: Annotated[str | None, Body(embed=True, description=_WHAT_IF)] = None) -> JsonResponse:
        """Evaluates the recorded policy again for every action, on its recorded signals, and compares the decisions.

        As `tine replay --actions --json` where the code is absent: events and state are not derived again.
        """
        result = find_run(catalogue, run).replay_actions(policy_text=policy, code=False, timeout=_POLICY_SECONDS)
        if result.refusal:
            raise result.refusal
        return JsonResponse(actions.document([result]))

    @router.get("/runs/{run:path}")
    def show(run: str) -> JsonResponse:
        """As `tine show --json`. A run is named by its id, four digits or more of that, or a name."""
        return JsonResponse(documents.show(find_run(catalogue, run)))

    return router
