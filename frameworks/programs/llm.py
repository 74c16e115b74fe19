# /// script
# dependencies = ["llm==0.36"]
# ///
import llm
import sqlite_utils
from llm.migrations import migrate
from shop import TOOLS

chain = llm.get_model("gpt-4o-mini").chain("The kettle leaks.", system="Be patient.", tools=TOOLS)
for text in chain:
    print(text, end="", flush=True)
log = sqlite_utils.Database(llm.user_dir() / "logs.db")
migrate(log)
chain.log_to_db(log)
