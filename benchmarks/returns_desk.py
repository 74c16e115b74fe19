"""A support agent of two turns. It keeps its history in SQLite, and acts on a shop. Its arguments are order numbers."""

import json
import os
import sqlite3
import sys
from contextlib import closing
from urllib.request import Request, urlopen

import tine


def post(path, body):
    request = Request(os.environ["STAGE"] + path, json.dumps(body).encode(), {"content-type": "application/json"})
    with urlopen(request) as response:
        return json.load(response)


@tine.entry
def turn(session, text):
    tine.identify(session=session)
    with closing(sqlite3.connect("chat.db")) as database, database:
        database.execute("create table if not exists said (session, role, content)")
        rows = database.execute("select role, content from said where session = ?", [session])
        messages = [*({"role": role, "content": content} for role, content in rows), {"role": "user", "content": text}]
        while True:
            said = post("/v1/chat/completions", {"model": "recorded", "messages": messages})["choices"][0]["message"]
            messages.append(said)
            for call in said.get("tool_calls", ()):
                answer = post("/" + call["function"]["name"], json.loads(call["function"]["arguments"]))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": json.dumps(answer)})
            if not said.get("tool_calls"):
                break
        for role, content in (("user", text), ("assistant", said["content"])):
            database.execute("insert into said values (?, ?, ?)", [session, role, content])
    return {"reply": said["content"]}


if __name__ == "__main__":
    for order in sys.argv[1:]:
        turn(order, f"The kettle of order {order} leaks.")
        turn(order, "Yes, please.")
