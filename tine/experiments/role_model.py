"""A model that an experiment itself asks, in a role such as judge. Each answer is a run, and is paid for once."""

import json
import os
from dataclasses import dataclass, field
from typing import Any

from tine import http
from tine.api import Run
from tine.errors import RefusedError
from tine.experiments.budget import SharedBudget, Spending, one_call
from tine.objects.model import ModelCall, Usage
from tine.providers.prices import price
from tine.store.store import now

JUDGE, USER = ROLES = "judge", "simulated-user"  # Their runs belong to applications of these names.
_ANSWER_TOKENS = 100


@dataclass(frozen=True)
class RoleModel:
    role: str
    model: str
    system: str
    base_url: str | None = None
    api_key: str | None = field(default=None, repr=False)

    def check(self, budget: SharedBudget) -> None:
        """Refuse unless the model has an address or a key, somebody listens there, and the budget can be kept."""
        url = self._url()
        if budget.limit is not None and self.expected("").cost is None:
            hint = "name a model with a known price, or leave out --max-cost"
            raise RefusedError(f"the price of the {self.role} {self.model} is unknown", hint)
        http.check_listening(url, f"the {self.role} {self.model}")

    def expected(self, prompt: str) -> Spending:
        tokens = len(self.system + prompt) // 3
        name = self.model.removeprefix("openai:").removeprefix("anthropic:")
        cost = price(ModelCall("", name, usage=Usage(tokens, _ANSWER_TOKENS)), "", now())
        return Spending(model_calls=1, tokens=tokens + _ANSWER_TOKENS, cost=cost)

    def known(self, about: Run, prompt: str, sample: int = 0) -> Run | None:
        return about.recall(self._key(prompt, sample))

    def ask(self, about: Run, prompt: str, budget: SharedBudget, sample: int = 0) -> tuple[str, Run | None]:
        """Return the answer, and a run that `keep` is to be given if the answer is of use."""
        from tine.api.agent import Agent

        if known := self.known(about, prompt, sample):
            return known.outcome.result, None
        self._url()
        recording: dict[str, Any] = {"app": self.role, "store": about.store_path, "moves_head": False}
        recording["identity"] = about._record.identity  # It quotes the run, and must be erased with it.
        agent = Agent(self.model, self.system, base_url=self.base_url, api_key=self.api_key, **recording)
        cost = self.expected(prompt).cost
        with budget.share(cost) as share:
            if share is not None and (cost is None or cost > share):
                raise RefusedError(f"over budget: the {self.role} cannot be paid for", "raise --max-cost")
            answer = agent.run(prompt)
            steps = answer.run.steps if answer.run else ()
            budget.add(sum((one_call(step, step.cost) for step in steps if step.usage), Spending()))
        return answer.text, answer.run

    def keep(self, answer: Run | None, prompt: str, sample: int = 0) -> None:
        if answer:
            answer.remember(self._key(prompt, sample))

    def _key(self, prompt: str, sample: int) -> str:
        return json.dumps([self.role, self.model, self.base_url, self.system, prompt, *([sample] if sample else [])])

    def _url(self) -> str:
        from tine.agent.model import Model

        model = Model.named(self.model, base_url=self.base_url)
        variables = model.dialect.endpoint.url_variables[0], model.dialect.endpoint.key_variables[0]
        if not (self.base_url or self.api_key or any(map(os.environ.get, variables))):
            raise RefusedError(
                f"the {self.role} {self.model} has no address and no key", f"set {' or '.join(variables)}"
            )
        return model.url
