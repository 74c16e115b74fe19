# /// script
# dependencies = ["langchain==1.7.1", "langchain-openai==1.8.11", "langgraph-checkpoint-sqlite==3.2.0"]
# ///
import asyncio

from langchain.agents import create_agent
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from shop import TOOLS


async def main():
    async with AsyncSqliteSaver.from_conn_string("checkpoints.db") as saver:
        agent = create_agent("openai:gpt-4o-mini", TOOLS, system_prompt="Be patient.", checkpointer=saver)
        state = await agent.ainvoke({"messages": ["The kettle leaks."]}, {"configurable": {"thread_id": "ada"}})
    print(state["messages"][-1].text)


asyncio.run(main())
