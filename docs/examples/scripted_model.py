"""A stand-in for OpenAI's Chat Completions, so that the manual's examples need no key. It is a script, and no model.

python scripted_model.py    # then set OPENAI_BASE_URL=http://127.0.0.1:8111/v1, and OPENAI_API_KEY to anything
"""

import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def decide(request):
    """Return the text of the answer, or its tool calls as a dictionary of arguments by tool."""
    said = {"system": [""], "user": [], "assistant": [], "tool": []}
    for message in request["messages"]:
        said[message["role"]].append(message.get("content") or "")
    order = re.search(r"\b[A-Z]\d+\b", " ".join(said["user"]))
    results = " ".join(said["tool"])
    tools = [tool["function"]["name"] for tool in request.get("tools", [])]
    if not order:
        return "Which order is it?"
    if not tools:
        return f"Thank you. I have found order {order[0]}."
    if not said["tool"]:
        look_ups = {"find_order": {"order": order[0]}, "read_policy": {"topic": "refunds"}}
        return {name: arguments for name, arguments in look_ups.items() if name in tools}
    if "paid" in results:
        return "Refunded." if "Be brief" in said["system"][-1] else "I am sorry about that. Your refund is on its way."
    price = re.search(r'"cents": ?(\d+)', results)
    if not price or "No returns" in results:
        return "I am sorry, but we cannot refund this order."
    # One name misplaces a digit, so that the experiments have something to find.
    cents = int(price[1]) * (10 if request["model"] == "gpt-4o-mini" else 1)
    return {"pay_back": {"order": order[0], "cents": cents}}


class ScriptedModel(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        answer = decide(request)
        if isinstance(answer, str):
            message, finish = {"role": "assistant", "content": answer}, "stop"
        else:
            functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in answer.items()]
            calls = [{"id": f"call_{one['name']}", "type": "function", "function": one} for one in functions]
            message, finish = {"role": "assistant", "tool_calls": calls}, "tool_calls"
        choice = {"index": 0, "finish_reason": finish, "delta" if request.get("stream") else "message": message}
        usage = {"prompt_tokens": 100 * len(request["messages"]), "completion_tokens": 20}
        response = json.dumps({"id": "scripted", "model": request["model"], "choices": [choice], "usage": usage})
        self.send_response(200)
        self.send_header("content-type", "text/event-stream" if request.get("stream") else "application/json")
        self.end_headers()
        self.wfile.write((f"data: {response}\n\ndata: [DONE]\n\n" if request.get("stream") else response).encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", 8111), ScriptedModel).serve_forever()
