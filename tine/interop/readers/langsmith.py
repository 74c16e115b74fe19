"""LangSmith's runs: a list, a tree under `child_runs`, or a batch of `post` and `patch` as its SDK sends them."""

from collections.abc import Iterator
from typing import Any

from tine.interop.builder import ImportBuilder
from tine.interop.forms import flat, microseconds, number, structured, tags_of
from tine.interop.observations import Observation, runs_of, start_time, usage_metadata
from tine.interop.readers import Importer, NewRun
from tine.providers.wire import Json, as_text, mapping, string

_KINDS = {"llm": "model", "chat_model": "model", "tool": "tool", "retriever": "retrieval"}


def _rows(record: Json, parent: Any = None) -> Iterator[Json]:
    is_run = "run_type" in record or record.keys() >= {"id", "dotted_order"}
    if is_run:
        given = {name: value for name, value in record.items() if value not in (None, {})}
        yield ({"parent_run_id": parent} if parent else {}) | {"id": record.get("run_id")} | given
    for inner in flat(record.get(name) for name in ("runs", "post", "patch", "child_runs")):
        yield from _rows(inner, record.get("id") if is_run else None)


def _trace(row: Json, rows: dict[str, Json]) -> str:
    """Older exports have no `trace_id`, and a trace's id is that of its root."""
    for _ in rows:
        if row.get("trace_id") or string(row.get("parent_run_id")) not in rows:
            break
        row = rows[row["parent_run_id"]]
    return string(row.get("trace_id") or row.get("parent_run_id") or row["id"])


def _unwrapped(value: Any, name: str) -> Any:
    """LangSmith keeps only objects, and wraps any other value in one."""
    value = structured(value)
    return structured(value[name]) if mapping(value).keys() == {name} else value


def _observation(row: Json, rows: dict[str, Json]) -> Observation:
    extra = mapping(structured(row.get("extra")))
    metadata, settings = mapping(extra.get("metadata") or row.get("metadata")), mapping(extra.get("invocation_params"))
    counts = number(row.get("prompt_tokens")), number(row.get("completion_tokens"))
    details = {"input_token_details": row.get("prompt_token_details")}
    details["output_token_details"] = row.get("completion_token_details")
    totals = details | {"input_tokens": counts[0], "output_tokens": counts[1]} if any(counts) else {}
    counted = mapping(metadata.get("usage_metadata")) or totals
    return Observation(
        trace=_trace(row, rows),
        id=row["id"],
        parent=string(row.get("parent_run_id")),
        kind=_KINDS.get(string(row.get("run_type")).lower(), ""),
        name=string(row.get("name")),
        started=start_time(row.get("start_time")),
        ended=microseconds(row.get("end_time")),
        input=_unwrapped(row.get("inputs"), "input"),
        output=_unwrapped(row.get("outputs"), "output"),
        error=as_text(row["error"]) if row.get("error") else None,
        model=string(metadata.get("ls_model_name") or settings.get("model") or settings.get("model_name")) or None,
        settings=settings,
        usage=usage_metadata(counted),
        # A run's own `session_id` is that of its project.
        session=next(filter(None, map(metadata.get, ("session_id", "thread_id", "conversation_id"))), None),
        user=metadata.get("user_id"),
        tags={} if row.get("parent_run_id") else tags_of(row.get("tags")),
    )


def _read(records: Iterator[Any], new_run: NewRun) -> Iterator[ImportBuilder]:
    rows: dict[str, Json] = {}
    for record in flat(records):
        for row in _rows(record):
            id_ = string(row["id"]) or str(len(rows))
            rows[id_] = rows.get(id_, {}) | row | {"id": id_}  # A patch completes the run that was posted.
    yield from runs_of((_observation(row, rows) for row in rows.values()), new_run)


def _is_export(record: Json) -> bool:
    return any("run_type" in row and row.keys() & {"inputs", "outputs", "start_time"} for row in _rows(record))


LANGSMITH = Importer("langsmith", _is_export, _read)
