"""A support agent as a web service. Only the two lines that name tine are about recording."""

import sqlite3
from contextlib import closing

import openai
from fastapi import Body, FastAPI
from fastapi.responses import StreamingResponse

import tine

client, app = openai.OpenAI(), FastAPI()
app.add_middleware(tine.ASGIMiddleware, name="support", exclude=["/health"])


def query(sql, *parameters):
    with closing(sqlite3.connect("chat.db")) as database, database:
        return database.execute(sql, parameters).fetchall()


query("create table if not exists said(session, role, content)")


@app.get("/health")
def health():
    return "ok"


@app.post("/chat/{session}")
def chat(session: str, user: str = Body(), text: str = Body()):
    tine.identify(session=session, user=user)
    query("insert into said values (?, 'user', ?)", session, text)
    history = query("select role, content from said where session = ?", session)
    messages = [{"role": role, "content": content} for role, content in [("system", "Be courteous."), *history]]

    def events():
        answer = ""
        for chunk in client.chat.completions.create(model="gpt-4o", messages=messages, stream=True):
            if chunk.choices and (words := chunk.choices[0].delta.content):
                answer += words
                yield f"data: {words}\n\n"
        query("insert into said values (?, 'assistant', ?)", session, answer)

    return StreamingResponse(events(), media_type="text/event-stream")
