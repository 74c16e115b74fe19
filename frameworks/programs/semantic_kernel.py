# /// script
# dependencies = ["semantic-kernel==1.45.0"]
# [tool.trial]
# answers = [["find_order", { order = "T7" }], ["pay_back", { order = "T7", cents = 900 }], "Paid NONCE"]
# ///
import asyncio

from semantic_kernel.agents import ChatCompletionAgent
from semantic_kernel.connectors.ai.open_ai import OpenAIChatCompletion
from semantic_kernel.functions import KernelPlugin, kernel_function
from shop import TOOLS


async def main():
    shop = KernelPlugin(name="shop", functions=[kernel_function(tool) for tool in TOOLS])
    service = OpenAIChatCompletion(ai_model_id="gpt-4o-mini")
    agent = ChatCompletionAgent(service=service, name="support", instructions="Be patient.", plugins=[shop])
    response = await agent.get_response(messages="The kettle leaks.")
    print(response.thread.id, response.content)


asyncio.run(main())
