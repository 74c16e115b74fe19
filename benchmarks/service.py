"""A service whose one route makes three model calls through the OpenAI SDK. RECORDED adds the middleware."""

import os

if os.environ["RECORDED"]:
    import tine

import openai
from fastapi import FastAPI

app = FastAPI()
if os.environ["RECORDED"]:
    app.add_middleware(tine.ASGIMiddleware, name="desk")
awaited, blocking = openai.AsyncOpenAI(), openai.OpenAI()
SYSTEM = "You answer the customers of a shop that sells kettles. Be brief and courteous. " * 12
TASKS = "Classify this.", "Draft a reply.", "Check the draft."
served = 0


def opening():
    global served
    served += 1
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": f"Order {served} leaks."}]


@app.get("/async")
async def in_a_task():
    messages = opening()
    for task in TASKS:
        messages.append({"role": "user", "content": task})
        answer = await awaited.chat.completions.create(model="gpt-4o", messages=messages)
        messages.append({"role": "assistant", "content": answer.choices[0].message.content})
    return {"reply": messages[-1]["content"]}


@app.get("/sync")
def in_a_thread():
    messages = opening()
    for task in TASKS:
        messages.append({"role": "user", "content": task})
        answer = blocking.chat.completions.create(model="gpt-4o", messages=messages)
        messages.append({"role": "assistant", "content": answer.choices[0].message.content})
    return {"reply": messages[-1]["content"]}
