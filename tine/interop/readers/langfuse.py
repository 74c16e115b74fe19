"""Langfuse's traces: as its page downloads one, as its API returns them, or as a table of observations."""

from collections.abc import Iterator
from typing import Any

from tine.interop.builder import ImportBuilder
from tine.interop.forms import flat, microseconds, number, reconciled, structured, tags_of
from tine.interop.observations import TIERS, Observation, runs_of, start_time
from tine.interop.readers import Importer, NewRun
from tine.objects.model import Billing, Usage
from tine.providers.wire import Json, decode_json, mapping, plus, string

_KINDS = {"GENERATION": "model", "TOOL": "tool", "RETRIEVER": "retrieval"}
_OTHER_TYPES = ("SPAN", "EVENT", "AGENT", "CHAIN", "EVALUATOR", "EMBEDDING", "GUARDRAIL")
_COUNTED_APART = ("cache", "ephemeral", "reasoning", "thoughts", "modality")


def _rows(record: Json) -> Iterator[Json]:
    """Yield the observations in a record. Exports spell a field `traceId` or `trace_id`, and here it is `traceid`."""
    row = _spelled(record)
    if row.keys() >= {"id", "traceid", "starttime"} and string(row.get("type")).upper() in (*_KINDS, *_OTHER_TYPES):
        yield row
    else:
        trace = _spelled(mapping(record.get("trace"))) | row
        whose = {name: trace[name] for name in ("sessionid", "userid", "tags") if trace.get(name)}
        for inner in flat(record.get(name) for name in ("trace", "traces", "data", "observations")):
            yield from (found | whose for found in _rows(inner))


def _spelled(record: Json) -> Json:
    return {str(name).lower().replace("_", ""): value for name, value in record.items()}


def _value(given: Any) -> Any:
    """An input or an output may be JSON as text, also twice over."""
    return structured(decode_json(given) if string(given).startswith('"') else given)


def _usage(row: Json) -> Usage:
    """Each key of `usageDetails` is billed apart, so `input` leaves out `input_cached_tokens`."""
    given = mapping(structured(row.get("usagedetails"))) or mapping(structured(row.get("usage")))
    given = given or {
        "input": row.get("inputusage", row.get("prompttokens")),
        "output": row.get("outputusage", row.get("completiontokens")),
    }
    counts = {str(name): n for name, value in given.items() if (n := number(value))}
    tier = next((tier for tier in TIERS for name in counts if tier in name), "")
    counts = {name: n for name, n in counts.items() if not name.endswith("_priority")}  # Only these are not apart.
    if not counts or given.get("unit") not in (None, "TOKENS"):
        return Usage()

    def of(*words: str) -> int | None:
        return plus(*(n for name, n in counts.items() if any(word in name for word in words)))

    written = counts.get("cache_creation_input_tokens") or of("cache_creation", "cache_write", "ephemeral")
    read, reasoning = of("cached", "cache_read"), of("reasoning", "thoughts")
    others = {name: n for name, n in counts.items() if not any(word in name for word in _COUNTED_APART)}
    input_ = plus(*(n for name, n in others.items() if name.startswith(("input", "prompt"))))
    output = plus(*(n for name, n in others.items() if name.startswith(("output", "completion", "candidates"))))
    if input_ is None and output is None:
        return Usage()
    total = of("total") or plus(input_, output, read, written, reasoning)
    billing = Billing(
        cache_write_1h_tokens=of("_1h") or 0,
        input_audio_tokens=of("input_audio") or 0,
        output_audio_tokens=of("output_audio") or 0,
        service_tier=tier,
    )
    return reconciled(Usage(input_ or 0, output or 0, read, written, reasoning, billing=billing), total, Usage())


def _observation(row: Json) -> Observation:
    settings = mapping(structured(row.get("modelparameters")))
    tools = mapping(structured(row.get("metadata"))).get("tools")
    return Observation(
        trace=string(row["traceid"]),
        id=str(row["id"]),
        parent=string(row.get("parentobservationid")),
        kind=_KINDS.get(row["type"].upper(), ""),
        name=string(row.get("name")),
        started=start_time(row["starttime"]),
        ended=microseconds(row.get("endtime")),
        input=_value(row.get("input")),
        output=_value(row.get("output")),
        error=string(row.get("statusmessage")) if row.get("level") == "ERROR" else None,
        model=string(row.get("model") or row.get("providedmodelname")) or None,
        settings=settings | ({"tools": tools} if tools else {}),
        usage=_usage(row),
        session=row.get("sessionid"),
        user=row.get("userid"),
        tags=tags_of(row.get("tags") or row.get("tracetags")),
    )


def _read(records: Iterator[Any], new_run: NewRun) -> Iterator[ImportBuilder]:
    left_out = new_run()  # It has no steps, so that the count is the file's and in no run's id.

    def observations() -> Iterator[Observation]:
        for record in flat(records):
            found = [*map(_observation, _rows(record))]
            left_out.skip("record without observations, such as a row of the table of traces", 0 if found else 1)
            yield from found

    yield from runs_of(observations(), new_run)
    if left_out.skipped:
        yield left_out


def _is_export(record: Json) -> bool:
    return any(_rows(record)) or record.keys() >= {"id", "bookmarked", "timestamp"}


LANGFUSE = Importer("langfuse", _is_export, _read)
