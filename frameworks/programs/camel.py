# /// script
# dependencies = ["camel-ai==0.2.90", "mcp==1.30.0"]
# ///
import os

from camel.agents import ChatAgent
from camel.models import ModelFactory
from shop import TOOLS

model = ModelFactory.create(model_platform="openai", model_type="gpt-4o-mini", url=f"{os.environ['STAGE']}/v1")
response = ChatAgent("Be patient.", model=model, tools=TOOLS).step("The kettle leaks.")
print(response.msgs[0].content, response.info["usage"])
