# /// script
# dependencies = ["burr[tracking-client]==0.42.0", "openai==3.76.1"]
# [tool.trial]
# answers = ["It leaks NONCE", "Paid NONCE"]
# ///
from burr.core import ApplicationBuilder, action
from openai import OpenAI
from shop import pay_back


@action(reads=["chat"], writes=["chat"])
def reply(state):
    answer = OpenAI().chat.completions.create(model="gpt-4o-mini", messages=state["chat"])
    return state.append(chat={"role": "assistant", "content": answer.choices[0].message.content})


@action(reads=[], writes=["chat"])
def refund(state):
    return state.append(chat={"role": "user", "content": pay_back("T7", 900)})


builder = ApplicationBuilder().with_actions(judge=reply, refund=refund, confirm=reply).with_entrypoint("judge")
builder = builder.with_transitions(("judge", "refund"), ("refund", "confirm")).with_tracker(project="shop")
application = builder.with_state(chat=[{"role": "user", "content": "Be patient. The kettle leaks."}]).build()
print(application.run(halt_after=["confirm"])[2]["chat"][-1])
