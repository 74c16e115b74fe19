# /// script
# dependencies = ["langroid==0.69.16"]
# [tool.trial]
# answers = [["refund", { order = "T7", cents = 900 }], "DONE Paid NONCE"]
# ///
import langroid
from langroid.language_models import OpenAIGPTConfig
from shop import pay_back


class Refund(langroid.ToolMessage):
    request: str = "refund"
    purpose: str = "To refund <cents> for an <order>."
    order: str
    cents: int

    def handle(self):
        return pay_back(self.order, self.cents)


config = langroid.ChatAgentConfig(llm=OpenAIGPTConfig(chat_model="gpt-4o-mini"), system_message="Be patient.")
agent = langroid.ChatAgent(config)
agent.enable_message(Refund)
print(langroid.Task(agent, interactive=False).run("The kettle leaks.").content)
