# /// script
# dependencies = ["haystack-ai==3.4.1"]
# ///
from haystack.components.agents import Agent
from haystack.components.generators.chat import OpenAIChatGenerator
from haystack.components.generators.utils import print_streaming_chunk
from haystack.dataclasses import ChatMessage
from haystack.tools import create_tool_from_function
from shop import TOOLS

agent = Agent(
    chat_generator=OpenAIChatGenerator(model="gpt-4o-mini"),
    tools=[create_tool_from_function(tool) for tool in TOOLS],
    system_prompt="Be patient.",
    streaming_callback=print_streaming_chunk,
)
print(agent.run(messages=[ChatMessage.from_user("The kettle leaks.")])["last_message"].text)
