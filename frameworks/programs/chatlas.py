# /// script
# dependencies = ["chatlas==0.23.0"]
# ///
import os

from chatlas import ChatOpenAI
from shop import TOOLS

chat = ChatOpenAI(model="gpt-4o-mini", system_prompt="Be patient.", base_url=os.environ["OPENAI_BASE_URL"])
for tool in TOOLS:
    chat.register_tool(tool)
chat.chat("The kettle leaks.")
