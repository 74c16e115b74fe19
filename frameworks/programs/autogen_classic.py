# /// script
# dependencies = ["autogen[openai]==0.14.1"]
# ///
from autogen import ConversableAgent, LLMConfig
from shop import TOOLS

agent = ConversableAgent("support", "Be patient.", llm_config=LLMConfig({"model": "gpt-4o-mini"}), functions=TOOLS)
agent.run(message="The kettle leaks.", max_turns=3, user_input=False).process()
