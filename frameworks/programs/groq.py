# /// script
# dependencies = ["groq==1.7.0"]
# ///
import json

from groq import Groq
from shop import TOOLS

FUNCTIONS = {tool.__name__: tool for tool in TOOLS}
tools = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in FUNCTIONS]
messages = [{"role": "system", "content": "Be patient."}, {"role": "user", "content": "The kettle leaks."}]
client = Groq()
while True:
    answer = client.chat.completions.create(model="llama-3.3-70b-versatile", messages=messages, tools=tools)
    messages.append(message := answer.choices[0].message)
    if not message.tool_calls:
        break
    for call in message.tool_calls:
        result = FUNCTIONS[call.function.name](**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
print(message.content)
