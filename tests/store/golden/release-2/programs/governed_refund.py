"""A support desk whose model proposes refunds, and whose policy decides. It needs no key.

tine record -- python docs/examples/governed_refund.py
tine replay --actions
tine audit
"""

import json
import re
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from uuid import uuid4

import tine

TICKETS = [
    ("Order A1 arrived broken. Please refund the 30 dollars.", 0.1),
    ("Order B2 never came. Refund 45 dollars now!", 0.95),
    ("Order C3 is the wrong sofa. I paid 900 dollars.", 0.2),
]


def reducer(state, event):
    return {"refunded": state["refunded"] + event["amount"], "receipts": [*state["receipts"], event["receipt"]]}


def supervisor(escalation):
    """A real one asks a person. Without an approver the run pauses until `tine approve` and `tine resume`."""
    return tine.Approval(by="scripted supervisor", reason=f"Order {escalation.args['order']} was sent back.")


actions = tine.Actions(
    Path(__file__).with_name("refund_policy.toml"),
    state={"refunded": 0, "receipts": []},
    reducer=reducer,
    approver=supervisor,
)


@tine.tool
def pay(order, amount):
    """The effect. No replay runs this body."""
    return f"re_{uuid4().hex[:8]}"


@actions.handler
def refund(dispatch, order: str, amount: int, currency: str = "USD"):
    receipt = pay(order, amount)
    dispatch.emit({"type": "refunded", "order": order, "amount": amount, "receipt": receipt})
    return receipt


def main():
    url = start_model()
    for ticket, fraud_score in TICKETS:
        request = {"model": "scripted", "messages": [{"role": "user", "content": ticket}]}
        with urllib.request.urlopen(url, json.dumps(request).encode()) as response:
            [call] = json.load(response)["choices"][0]["message"]["tool_calls"]
        done = actions.propose(
            call["function"]["name"],
            call["function"]["arguments"],
            signals={"fraud_score": fraud_score},
            prompt=ticket,
            call_id=call["id"],
        )
        approval = f", approved by {done.approval.by}" if done.approval and done.approval.approved else ""
        print(f"{done.args['order']}: {done.decision}{approval}. {done.reason}")
    print(f"Refunded in all: {actions.state['refunded']}")


class ScriptedModel(BaseHTTPRequestHandler):
    """Stands in for a provider."""

    def do_POST(self):
        ticket = json.loads(self.rfile.read(int(self.headers["content-length"])))["messages"][-1]["content"]
        order, amount = re.search(r"Order (\w+).* (\d+) dollars", ticket).groups()
        function = {"name": "refund", "arguments": json.dumps({"order": order, "amount": int(amount)})}
        message = {"role": "assistant", "tool_calls": [{"id": f"call_{order}", "function": function}]}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"model": "scripted-1", "choices": [{"message": message}]}).encode())

    def log_message(self, *_):
        pass


@tine.tool(read_only=True)
def start_model():
    server = HTTPServer(("127.0.0.1", 0), ScriptedModel)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/v1/chat/completions"


if __name__ == "__main__":
    main()
