# /// script
# dependencies = ["mem0ai==2.2.1"]
# [tool.trial]
# answers = ['{"memory": [{"id": "0", "text": "Has a kettle that leaks NONCE"}]}', "Refund it NONCE"]
# ///
from mem0 import Memory
from openai import OpenAI
from shop import pay_back

memory = Memory()
memory.add([{"role": "user", "content": "The kettle leaks."}], user_id="ada")
known = [found["memory"] for found in memory.search("kettle", filters={"user_id": "ada"})["results"]]
assert known
messages = [{"role": "system", "content": f"Be patient. You know: {known}"}, {"role": "user", "content": "Help!"}]
print(OpenAI().chat.completions.create(model="gpt-4o-mini", messages=messages).choices[0].message.content)
print(pay_back("T7", 900))
