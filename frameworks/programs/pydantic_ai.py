# /// script
# dependencies = ["pydantic-ai-slim[openai]==2.85.0"]
# ///
from pathlib import Path

from pydantic_ai import Agent
from shop import TOOLS

result = Agent("openai:gpt-4o-mini", instructions="Be patient.", tools=TOOLS).run_sync("The kettle leaks.")
Path("history.json").write_bytes(result.all_messages_json())
print(result.output)
