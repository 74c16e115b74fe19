"""What Langfuse, LangSmith and Inspect write."""

import csv
import io
import json
import struct
import zipfile
import zlib

import pytest
import zstandard

import tine
from tests.interop import samples
from tests.interop.samples import imported, lines, observation, only_run, zipped
from tine.objects.model import Billing, Usage

pytestmark = pytest.mark.usefixtures("project")


def test_langfuses_table_and_its_api_give_the_run_of_its_page():
    rows, table = samples.langfuse()["observations"], io.StringIO()
    rows[0]["input"] = json.dumps(json.loads(rows[0]["input"]), indent=1) + " " * 200_000
    writer = csv.DictWriter(table, list(rows[0]))
    writer.writeheader()
    writer.writerows({name: json.dumps(v) if isinstance(v, dict) else v for name, v in row.items()} for row in rows)
    assert only_run(table.getvalue()) == only_run({"data": rows}) == only_run(samples.langfuse())


@pytest.mark.parametrize(
    ("details", "billing"),
    [
        ({"input": 40, "input_cache_read": 60, "output": 15, "output_reasoning": 5, "total": 120}, Billing()),
        ({"input": 100, "input_cache_read": 60, "output": 20, "output_reasoning": 5, "total": 120}, Billing()),
        ({"input": 40, "cache_read_input_tokens": 60, "output": 15, "output_reasoning_tokens": 5}, Billing()),
        (
            {"input": 100, "input_priority": 40, "input_priority_cache_read": 60, "total": 120}
            | {"output": 20, "output_priority": 15, "output_priority_reasoning": 5},
            Billing(service_tier="priority"),
        ),
        (
            {"input_flex": 40, "input_flex_cache_read": 60, "output_flex": 15, "output_flex_reasoning": 5},
            Billing(service_tier="flex"),
        ),
        (
            {"input": 30, "input_audio": 10, "input_cache_read": 60, "output": 15, "output_reasoning": 5},
            Billing(input_audio_tokens=10),
        ),
    ],
)
def test_langfuses_counts_are_apart_or_included(details, billing):
    [step] = only_run([observation("g", "GENERATION", 0, usageDetails=details)]).steps
    assert step.usage == Usage(100, 20, 60, None, 5, billing=billing)


def test_a_generation_around_another_uses_no_tokens_of_its_own():
    counted = {"usageDetails": {"input": 1000, "output": 100}}
    run = only_run(
        [
            observation("a", "GENERATION", 0),
            observation("b", "GENERATION", 1, "a", **counted),
            observation("c", "GENERATION", 2, "b", model="gpt-4o", **counted),
        ]
    )
    assert ([step.usage.input_tokens for step in run.steps], run.cost) == ([0, 0, 1000], pytest.approx(0.0035))


def test_each_langfuse_trace_is_a_run_and_a_table_of_traces_is_named():
    failing = observation("g", "GENERATION", 0, traceId="other", level="ERROR", statusMessage="Overloaded")
    runs = imported(lines([failing, *samples.langfuse()["observations"]])).runs
    assert [(run.status, len(run.steps)) for run in runs] == [("failed", 1), ("complete", 4)]
    with pytest.raises(tine.InputError, match="a row of the table of traces"):
        imported([{"id": "t", "bookmarked": False, "timestamp": samples.TIME}])


def test_a_start_time_that_cannot_order_the_steps_is_refused():
    with pytest.raises(tine.InputError, match="the start time '01/03/2026 10:00' is not ISO 8601"):
        imported([observation("g", "GENERATION", 0, startTime="01/03/2026 10:00")])


def test_langsmiths_batches_give_the_run_of_its_tree():
    root = samples.langsmith()
    runs = [run | {"parent_run_id": "root"} for run in root.pop("child_runs")] + [root]
    patches = [{"id": run["id"], "dotted_order": "x", "outputs": run.pop("outputs")} for run in runs]
    run = only_run(lines([{"post": runs}, {"patch": patches}]))
    assert run == only_run(samples.langsmith()) and run.step(1).answer.text == ""


def test_langchains_counts_keep_what_sets_the_price():
    details = {"cache_creation": 0, "ephemeral_1h_input_tokens": 100_000}
    counts = {"input_tokens": 100_000, "output_tokens": 0, "input_token_details": details}
    metadata = {"ls_model_name": "claude-sonnet-4-5", "usage_metadata": counts}
    run = {"id": "a", "run_type": "llm", "start_time": samples.TIME, "extra": {"metadata": metadata}}
    assert only_run(run).cost == pytest.approx(0.60)


def eval_members():
    log = samples.inspect()
    [sample] = log.pop("samples")
    return {f"samples/{n}_epoch_1.json": sample | {"id": n} for n in (10, 1)} | {"header.json": log}


def zstd_zipped(members):
    """zipfile writes zstd only from Python 3.14 on, so its entries are stored and then marked."""
    plain = [json.dumps(content).encode() for content in members.values()]
    data = bytearray(zipped(dict(zip(members, map(zstandard.compress, plain), strict=True)), zipfile.ZIP_STORED))
    entry = zipfile.ZipFile(io.BytesIO(data)).start_dir
    for name, content in zip(members, plain, strict=True):
        for offset, form, value in ((10, "<H", 93), (16, "<I", zlib.crc32(content)), (24, "<I", len(content))):
            struct.pack_into(form, data, entry + offset, value)
        entry += 46 + len(name)
    return bytes(data)


@pytest.mark.parametrize("archive", [zipped, zstd_zipped])
def test_each_sample_of_an_eval_log_is_a_run(archive):
    first, second = imported(archive(eval_members())).runs
    assert first == only_run(samples.inspect())
    assert (second.app, second.outcome.label, second.outcome.result["sample"]) == ("weather", {"match": "C"}, 10)


@pytest.mark.parametrize(
    ("message", "data"),
    [
        ("a zip archive, and no Inspect log", zipped({"log.json": []})),
        ("an Office document", zipped({"[Content_Types].xml": b""})),
        ("a zip archive that cannot be opened", zipped(eval_members())[:-30]),
        ("samples/1.json in .* is not valid JSON", zipped(eval_members() | {"samples/1.json": b"{"})),
    ],
    ids=["other", "office", "cut off", "bad member"],
)
def test_a_zip_that_is_no_whole_eval_log(message, data):
    with pytest.raises(tine.InputError, match=message):
        imported(data)


def test_inspects_scorer_has_a_lane_and_its_cache_is_free():
    log = samples.inspect()
    events = log["samples"][0]["events"]
    scorer = {"event": "span_begin", "id": "s", "type": "scorer", "name": "judge"}
    events += [scorer, events[0] | {"span_id": "s", "cache": "read"}]
    run = only_run(log)
    assert (run.steps[-1].lane, run.usage.input_tokens) == ("main/judge", 250)


def test_an_import_takes_its_session_user_and_tags_from_the_trace(project):
    page = samples.langfuse()
    page["trace"] = page.get("trace", {}) | {"sessionId": "s1", "userId": "ann", "tags": ["plan:pro", "beta"]}
    root = {"id": "r", "run_type": "llm", "start_time": "2026-01-01T00:00:00", "inputs": {"prompt": "Hi"}}
    root |= {"session_id": "a-project", "tags": ["plan:pro", "beta"]}
    root["extra"] = {"metadata": {"thread_id": "s1", "user_id": "ann"}}
    runs = [only_run(page), only_run([root])]
    project.repo.export(runs[:1], "spans.json", format="otlp")
    for run in [*runs, only_run((project / "spans.json").read_text())]:
        assert (run.session, run.user, run.tags) == ("s1", "ann", {"plan": "pro", "beta": "true"})
    assert only_run(lines([line | {"sessionId": "s2"} for line in samples.claude_code()])).session == "s2"
