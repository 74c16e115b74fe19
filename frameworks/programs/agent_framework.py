# /// script
# dependencies = ["agent-framework-core==1.26.0", "agent-framework-openai==1.18.2"]
# [tool.trial]
# answers = [["find_order", { order = "T7" }], ["pay_back", { order = "T7", cents = 900 }], "Paid NONCE"]
# ///
import asyncio

from agent_framework import Agent
from agent_framework.openai import OpenAIChatClient
from shop import TOOLS


async def main():
    agent = Agent(client=OpenAIChatClient(model="gpt-4o-mini"), instructions="Be patient.", tools=TOOLS)
    async for update in agent.run("The kettle leaks.", stream=True):
        print(update.text, end="", flush=True)


asyncio.run(main())
