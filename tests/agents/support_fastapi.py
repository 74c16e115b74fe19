import os
import time
from typing import Annotated

import jwt
import sqlalchemy as sa
from fastapi import BackgroundTasks, Depends, FastAPI, Header, HTTPException
from fastapi.responses import StreamingResponse

import tine

# isort: split
import support_shared as shared

engine = sa.create_engine(os.environ["DATABASE"].replace("postgresql:", "postgresql+psycopg:"), pool_pre_ping=True)
app = FastAPI()
app.add_middleware(tine.ASGIMiddleware, name="support", exclude=["/health"])


def signed_in(authorization: str = Header()):
    try:
        return jwt.decode(authorization.split()[1], shared.SIGNING_KEY, ["HS256"])["sub"]
    except jwt.InvalidTokenError:
        raise HTTPException(401) from None


def keep(session, role, content):
    with engine.begin() as link:
        row = {"s": session, "r": role, "c": content, "t": time.time()}
        link.execute(sa.text("insert into said values (:s, :r, :c, :t)"), row)


@app.get("/health")
def health():
    with engine.connect() as link:
        return link.execute(sa.text("select 1")).scalar()


@app.post("/chat/{session}")
async def chat(session: str, asked: dict, later: BackgroundTasks, user: Annotated[str, Depends(signed_in)]):
    tine.identify(session=session, user=user)
    said = []

    def events():
        keep(session, "user", asked["text"])
        with engine.connect() as link:
            query = sa.text("select role, content from said where session = :s order by at")
            history = [*map(dict, link.execute(query, {"s": session}).mappings())]
        for word in shared.words(user, history):
            said.append(word)
            yield f"data: {word}\n\n"

    later.add_task(lambda: keep(session, "assistant", "".join(said)))
    return StreamingResponse(events(), media_type="text/event-stream")
