"""The routes of push and pull."""

from typing import Annotated

from fastapi import APIRouter, Body, Path, Request, Response
from msgspec import to_builtins
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from tine.remotes.store_remote import StoreRemote
from tine.web.guard import require
from tine.web.responses import JsonResponse

_ID = "^[0-9a-f]{64}$"
_PACK = "application/octet-stream"
_TAKES_A_PACK = {"requestBody": {"required": True, "content": {_PACK: {}}}}

Id = Annotated[str, Field(pattern=_ID)]
IdInPath = Annotated[str, Path(pattern=_ID)]


class PackResponse(Response):
    media_type = _PACK


class Move(BaseModel):
    name: str
    old: Id | None
    new: Id


def routes(remote: StoreRemote) -> APIRouter:
    router = APIRouter(prefix="/api/sync", tags=["push and pull"])

    @router.post("/survey")
    def survey(
        request: Request,
        runs: Annotated[list[Id] | None, Body()] = None,
        refs: Annotated[list[str] | None, Body()] = None,
    ) -> JsonResponse:
        """Which of these runs the server has, with their notes, and where these refs point. Null asks for all."""
        if runs is None or refs is None:
            require(request.scope, "read")
        return JsonResponse(to_builtins(remote.survey(runs, refs)))

    @router.get("/find/{prefix}")
    def find(prefix: Annotated[str, Path(pattern="^[0-9a-f]{4,64}$")]) -> JsonResponse:
        """The ids that start with these digits."""
        return JsonResponse(remote.find(prefix))

    @router.get("/runs/{run}", response_class=PackResponse)
    def fetch_run(run: IdInPath) -> Response:
        """The run as a pack, built on its parent if the server has that."""
        return PackResponse(remote.fetch_run(run))

    @router.get("/runs/{run}/notes/{note}", response_class=PackResponse)
    def fetch_note(run: IdInPath, note: IdInPath) -> Response:
        """One note as a pack."""
        return PackResponse(remote.fetch_note(run, note, False))

    @router.put("/runs/{run}", status_code=204, openapi_extra=_TAKES_A_PACK)
    async def send_run(run: IdInPath, request: Request) -> None:
        """Verifies the run, and stores all of it or none."""
        await run_in_threadpool(remote.send_run, run, None, await request.body())

    @router.put("/runs/{run}/notes/{note}", status_code=204, openapi_extra=_TAKES_A_PACK)
    async def send_note(run: IdInPath, note: IdInPath, request: Request) -> None:
        """Verifies the note and stores it. An erasure is carried out."""
        await run_in_threadpool(remote.send_note, run, note, False, await request.body())

    @router.get("/owners/{owner}")
    def owned_by(owner: IdInPath) -> JsonResponse:
        """The ids of the runs of a session or a user, which is given by its hash."""
        return JsonResponse(remote.owned_by(owner))

    @router.post("/owners/{owner}/erase", status_code=204)
    def forget(owner: IdInPath, until: Annotated[int, Body(embed=True, ge=0, lt=2**57)]) -> None:
        """Erases those runs, up to a time in microseconds, and takes none of them again."""
        remote.forget(owner, until)

    @router.post("/refs", status_code=204)
    def move_ref(move: Move) -> None:
        """Compare and swap. A conflict is 409."""
        remote.move_ref(move.name, move.old, move.new)

    return router
