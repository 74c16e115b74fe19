"""A tool-using agent with parallel calls, a clock, a UUID and two effects. It starts quickly: there is no SDK."""

import json
import os
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from uuid import uuid4

STAGE = os.environ["STAGE"]
MODEL = "gpt-4o"
MANNER = "Be courteous."


def call(path, body=None):
    headers = {"authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"} if "chat" in path else {}
    request = urllib.request.Request(STAGE + path, body and json.dumps(body).encode(), headers)
    return json.load(urllib.request.urlopen(request))


def find_order(order):
    return call(f"/orders/{order}")


def read_policy(topic):
    return call(f"/policies/{topic}")


def pay_back(order, cents):
    receipt = call("/payments", {"order": order, "cents": cents})
    with open("ledger.txt", "a") as ledger:
        ledger.write(f"{order} {cents} {receipt['nonce']}\n")
    return receipt


def use(tool_call):
    result = globals()[tool_call["function"]["name"]](**json.loads(tool_call["function"]["arguments"]))
    return {"role": "tool", "tool_call_id": tool_call["id"], "content": json.dumps(result)}


tools = [{"type": "function", "function": {"name": name}} for name in ("find_order", "read_policy", "pay_back")]
case = uuid4()
messages = [
    {"role": "system", "content": f"{MANNER} Case {case}, opened {datetime.now()}."},
    {"role": "user", "content": sys.argv[1] if sys.argv[1:] else "The kettle leaks."},
]
while True:
    message = call("/v1/chat/completions", {"model": MODEL, "messages": messages, "tools": tools})["choices"][0][
        "message"
    ]
    if not message.get("tool_calls"):
        break
    with ThreadPoolExecutor() as pool:
        messages += [message, *pool.map(use, message["tool_calls"])]
print(case, message["content"])
