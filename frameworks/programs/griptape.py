# /// script
# dependencies = ["griptape==1.13.0"]
# [tool.trial]
# answers = ["It leaks NONCE", "Paid NONCE"]
# ///
from griptape.drivers.memory.conversation.local import LocalConversationMemoryDriver
from griptape.memory.structure import ConversationMemory
from griptape.structures import Agent
from shop import pay_back

memory = ConversationMemory(conversation_memory_driver=LocalConversationMemoryDriver(persist_file="memory.json"))
agent = Agent(conversation_memory=memory)
agent.run("Be patient. The kettle leaks.")
print(agent.run(f"Here is the receipt: {pay_back('T7', 900)}").output)
