# /// script
# dependencies = ["mirascope[openai]==2.8.2"]
# ///
from mirascope import llm
from shop import TOOLS


@llm.call("openai/gpt-4o-mini", tools=[llm.tool(tool) for tool in TOOLS])
def support(complaint: str):
    return f"Be patient. {complaint}"


response = support("The kettle leaks.")
while response.tool_calls:
    response = response.resume(response.execute_tools())
print(response.text())
