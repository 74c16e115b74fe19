# /// script
# dependencies = ["magentic==0.41.1"]
# [tool.trial]
# answers = [["pay_back", { order = "T7", cents = 900 }], "Paid NONCE"]
# ///
from magentic import prompt_chain
from shop import TOOLS


@prompt_chain("Be patient. {complaint}", functions=TOOLS)
def support(complaint: str) -> str: ...


print(support("The kettle leaks."))
