# /// script
# dependencies = ["llama-index-core==0.14.26", "llama-index-llms-openai==0.9.1"]
# ///
import asyncio

from llama_index.core.agent.workflow import FunctionAgent
from llama_index.llms.openai import OpenAI
from shop import TOOLS


async def main():
    agent = FunctionAgent(llm=OpenAI("gpt-4o-mini"), tools=TOOLS, system_prompt="Be patient.")
    print(await agent.run("The kettle leaks."))


asyncio.run(main())
