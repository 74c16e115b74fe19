# /// script
# dependencies = ["agno[openai,sqlite]==3.1.10"]
# ///
from agno.agent import Agent
from agno.db.sqlite import SqliteDb
from agno.models.openai import OpenAIChat
from shop import TOOLS

model, sessions = OpenAIChat(id="gpt-4o-mini"), SqliteDb(db_file="sessions.db")
agent = Agent(model=model, instructions="Be patient.", tools=TOOLS, db=sessions, add_datetime_to_context=True)
agent.print_response("The kettle leaks.", stream=True)
