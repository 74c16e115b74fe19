# /// script
# dependencies = ["mistralai==3.14.0"]
# ///
import json
import os

from mistralai.client import Mistral
from shop import TOOLS

FUNCTIONS = {tool.__name__: tool for tool in TOOLS}
tools = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in FUNCTIONS]
messages = [{"role": "system", "content": "Be patient."}, {"role": "user", "content": "The kettle leaks."}]
with Mistral(api_key=os.environ["MISTRAL_API_KEY"], server_url=os.environ["STAGE"]) as client:
    while True:
        message = client.chat.complete(model="mistral-small-latest", messages=messages, tools=tools).choices[0].message
        messages.append(message)
        if not message.tool_calls:
            break
        for call in message.tool_calls:
            result = FUNCTIONS[call.function.name](**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
print(message.content)
