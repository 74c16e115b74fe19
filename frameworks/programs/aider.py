# /// script
# dependencies = ["aider-chat==0.86.2"]
# [tool.trial]
# answers = ["reply.txt\n```\nSorry NONCE\n```\n", "reply.txt\n```\nSorry, and refunded NONCE\n```\n"]
# ///
from aider.coders import Coder
from aider.io import InputOutput
from aider.models import Model, model_info_manager
from shop import pay_back

# Without this, aider downloads a list of models.
for name in ("gpt-4o-mini", "gpt-4o"):
    model_info_manager.local_model_metadata[name] = {"max_input_tokens": 128_000, "litellm_provider": "openai"}
coder = Coder.create(Model("gpt-4o-mini"), "whole", InputOutput(yes=True), fnames=["reply.txt"])
coder.run("Write a patient reply about a kettle that leaks.")
pay_back("T7", 900)
coder.run("Mention the refund.")
with open("reply.txt") as reply:
    assert "refunded" in reply.read()
