# /// script
# dependencies = ["beeai-framework==0.1.85"]
# [tool.trial]
# answers = [
#   '{"item": {"name": "pay_back", "parameters": {"order": "T7", "cents": 900}}}',
#   '{"item": {"name": "final_answer", "parameters": {"response": "Paid NONCE"}}}',
# ]
# ///
import asyncio

from beeai_framework.agents.requirement import RequirementAgent
from beeai_framework.backend import ChatModel
from beeai_framework.middleware.trajectory import GlobalTrajectoryMiddleware
from beeai_framework.tools import tool
from shop import TOOLS


async def main():
    model = ChatModel.from_name("openai:gpt-4o-mini")
    agent = RequirementAgent(llm=model, tools=[*map(tool, TOOLS)], instructions="Be patient.")
    response = await agent.run("The kettle leaks.").middleware(GlobalTrajectoryMiddleware())
    print(response.last_message.text)


asyncio.run(main())
