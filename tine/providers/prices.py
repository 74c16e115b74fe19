"""What a model call costs in US dollars, from the tables that ship in genai-prices. None is unknown, never free."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache, partial
from importlib.util import find_spec

from tine.objects.model import UNKNOWN_MODEL, ModelCall, Step, Usage
from tine.providers.translation import split_target
from tine.providers.wire import count, events, mapping, string

SERVICE = re.compile(  # The name of a step that `service_cost` prices.
    r"POST .*(/embeddings|/v\d/(embed|rerank)|:(embedContent|batchEmbedContents)|/model/.*embed.*/invoke"
    r"|/audio/(transcriptions|translations)|/images/(edits|variations))"
)
_NEVER_SENT = ("httpx.ConnectError", "httpx2.ConnectError", "urllib.error.URLError")
_RATES = {  # Each count of `Billing` that has a rate of its own, and that rate's name in the tables.
    "cache_write_1h_tokens": "cache_write_1h_mtok",
    "input_audio_tokens": "input_audio_mtok",
    "output_audio_tokens": "output_audio_mtok",
    "output_image_tokens": "output_image_mtok",
    "web_searches": "web_searches_kcount",
    "storage_searches": "storage_searches_kcount",
}
INSTALL_HINT = 'install the cost extra: pip install ".[cost]" in a clone of tine'


def prices_installed() -> bool:
    return find_spec("genai_prices") is not None


def step_cost(step: Step, url: str) -> float | None:
    if step.boundary == UNKNOWN_MODEL and step.origin != "edited" and 0 < step.status < 400:
        return None
    if step.call is None or step.origin == "edited":
        return 0.0
    if (step.status >= 400 or step.error in _NEVER_SENT) and step.call.usage == Usage():
        return 0.0  # a request that was turned away is not billed
    return price(step.call, url, step.started)


def service_cost(step: Step, url: str, read_output: Callable[[], bytes]) -> float | None:
    """Price a provider's work that is no conversation. Only an embedding says what it is billed by."""
    if step.origin == "edited" or not 0 < step.status < 400:
        return 0.0
    answer = next(events(read_output()), {})
    usage = Usage(count(mapping(answer.get("usage")).get("prompt_tokens")), 0)
    return price(ModelCall("", string(answer.get("model")), usage=usage), url, step.started)


def price(call: ModelCall, url: str, microseconds: int) -> float | None:
    usage = call.usage
    if usage.input_tokens is None or usage.output_tokens is None or usage.billing.unpriced or not prices_installed():
        return None
    when = datetime.fromtimestamp(microseconds / 1e6, UTC)
    target, name = split_target(call.model or "")
    url = target.endpoint.url if target else url  # A translated call keeps the address that the program asked.
    # Bedrock's id says whether the call was routed globally, which is cheaper. The answer's name does not.
    names = (name, call.answered_by) if _provider_at(url) == "aws" else (call.answered_by, name)
    for model in filter(None, names):
        with suppress(LookupError, ValueError, ArithmeticError):  # an unknown model, or counts that cannot be
            return _listed_price(usage, model, _provider_at(url), when)
    return None


def _listed_price(usage: Usage, model: str, provider: str | None, when: datetime) -> float | None:
    """The tables fall back on the standard rate where they lack one, which would be a wrong price."""
    from genai_prices import Usage as PricedUsage
    from genai_prices import calc_price

    billing = usage.billing
    extras = {name: getattr(billing, name) for name in _RATES if getattr(billing, name)}
    counts = PricedUsage(
        input_tokens=billing.billed_input_tokens or usage.input_tokens,
        output_tokens=billing.billed_output_tokens or usage.output_tokens,
        cache_read_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        **extras | ({"cache_audio_read_tokens": billing.cache_audio_read_tokens} if billing.input_audio_tokens else {}),
    )
    context = {"processing" if billing.service_tier == "batch" else "service_tier": billing.service_tier}
    context = {name: value for name, value in (context | {"speed": billing.speed}).items() if value}
    calculate = partial(calc_price, counts, model, provider_id=provider, genai_request_timestamp=when)
    found = calculate(price_context=context)
    rates = found.model_price
    if found.provider.id == "google":  # It lists a rate for audio input only where that differs from text.
        extras.pop("input_audio_tokens", None)
    if any(getattr(rates, _RATES[name]) is None for name in extras):
        return None
    if any(calculate(price_context=context | {name: ""}).model_price == rates for name in context):
        return None
    # A long prompt has higher rates, and the sum of two passes does not tell whether either was long.
    tiers = getattr(rates.input_mtok, "tiers", ())
    if billing.compaction_tokens and any((usage.input_tokens or 0) > tier.start for tier in tiers):
        return None
    return float(found.total_price)


@lru_cache
def _provider_at(url: str) -> str | None:
    """Return None for a gateway or a local server, which is priced at the list price of the model's maker."""
    from genai_prices.data_snapshot import get_snapshot

    try:
        return get_snapshot().find_provider(None, None, url).id
    except LookupError:
        return None
