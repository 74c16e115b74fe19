# /// script
# dependencies = ["marvin==3.2.7", "pydantic-ai==1.80.0"]
# [tool.trial]
# answers = [["pay_back", { order = "T7", cents = 900 }], ["MarkTaskSuccessful", { result = "Paid" }]]
# ///
import marvin
from shop import TOOLS

agent = marvin.Agent(name="Support", instructions="Be patient.", model="openai:gpt-4o-mini", tools=TOOLS)
print(agent.say("The kettle leaks."))
