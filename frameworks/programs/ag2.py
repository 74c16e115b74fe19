# /// script
# dependencies = ["ag2[openai]==1.2.1"]
# ///
import asyncio

from ag2 import Agent, tool
from ag2.config import OpenAIConfig
from shop import TOOLS


async def main():
    agent = Agent("support", prompt="Be patient.", config=OpenAIConfig(model="gpt-4o-mini"), tools=[*map(tool, TOOLS)])
    reply = await agent.ask("The kettle leaks.")
    print(reply.body, (await reply.ask("Thank you.")).body)


asyncio.run(main())
