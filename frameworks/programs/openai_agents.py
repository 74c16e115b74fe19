# /// script
# dependencies = ["openai-agents==0.30.0"]
# ///
import asyncio

from agents import Agent, Runner, SQLiteSession, function_tool
from shop import TOOLS


async def main():
    agent = Agent("support", instructions="Be patient.", tools=[*map(function_tool, TOOLS)])
    session = SQLiteSession("ada", "conversations.db")
    for text in ("The kettle leaks.", "Thank you."):
        print((await Runner.run(agent, text, session=session)).final_output)


asyncio.run(main())
