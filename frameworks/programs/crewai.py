# /// script
# dependencies = ["crewai==1.15.44"]
# ///
from crewai import Agent, Crew, Task
from crewai.tools import tool
from shop import TOOLS

tools = [tool(function) for function in TOOLS]
agent = Agent(role="Support", goal="Be patient.", backstory="You sell kettles.", llm="gpt-4o-mini", tools=tools)
task = Task(description="The kettle leaks.", expected_output="A reply", agent=agent, output_file="reply.md")
print(Crew(agents=[agent], tasks=[task], verbose=True).kickoff())
