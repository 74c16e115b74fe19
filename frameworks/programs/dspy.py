# /// script
# dependencies = ["dspy==3.5.1"]
# [tool.trial]
# answers = ["<plan>It leaks NONCE</plan><cents>900</cents>", "<reply>Paid NONCE</reply>"]
# ///
import os
from datetime import datetime

import dspy
from shop import pay_back

dspy.configure(lm=dspy.LM("openai/gpt-4o-mini", api_base=os.environ["OPENAI_BASE_URL"]))
judge = dspy.ChainOfThought(dspy.Signature("complaint -> cents: int", "Be patient."))
judged = judge(complaint=f"At {datetime.now()} the kettle leaks.")
print(dspy.Predict("receipt -> reply")(receipt=pay_back("T7", judged.cents)).reply)
