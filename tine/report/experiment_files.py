"""The results of experiments for programs, as JSON, JUnit XML, Markdown and CSV."""

import re
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from datetime import datetime
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import click

from tine.api import Run
from tine.api.experiments import trials_in
from tine.engine.divergence import Divergence
from tine.experiments.gate import Gate
from tine.experiments.monitor import read_history
from tine.experiments.trials import Result
from tine.interop.tables import csv_bytes
from tine.report import documents, experiments, verdicts
from tine.report.text import one_line, safe

_COLUMNS = ("trial", "class", "outcome", "expected", "score", "first_difference", "rerun", "reason")
_CSV_HEADER = ("name", "run", "group", *_COLUMNS)


def document(kind: str, result: object) -> dict[str, Any]:
    return {"experiment": kind, **_plain(result)} | ({"ok": result.ok} if isinstance(result, Gate) else {})


def _plain(value: Any) -> Any:
    if isinstance(value, Run):
        return value.id
    if isinstance(value, Divergence):
        return documents.divergence(value)
    if is_dataclass(value):
        shown = (field.name for field in fields(value) if not (isinstance(value, Result) and field.name == "_hint"))
        return {name.rstrip("_"): _plain(getattr(value, name)) for name in shown}
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [*map(_plain, sorted(value, key=repr) if isinstance(value, set | frozenset) else value)]
    if isinstance(value, datetime):
        return value.isoformat()
    return value if isinstance(value, str | int | float | None) else repr(value)


def csv(document: dict[str, Any]) -> bytes:
    trials = trials_in(document)
    return csv_bytes(_CSV_HEADER, ([trial[column] for column in _CSV_HEADER] for trial in trials))


def _explanation(result: Result) -> str:
    found = result.divergence
    lines = [] if found and not found.ending else [safe(experiments.detail(result))]
    lines += verdicts.divergence(found) if found else ()
    return click.unstyle("\n".join(lines))


def junit(kind: str, result: Gate) -> bytes:
    failed = {id(failure): "error" if failure.class_ == "error" else "failure" for failure in result.failures}
    totals = {f"{tag}s": str([*failed.values()].count(tag)) for tag in ("failure", "error")}
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", totals, name=f"tine {kind}", tests=str(len(result.results)))
    for row in result.results:
        name = one_line(row.name) + (f"[{row.trial}]" if row.trial else "")
        case = ElementTree.SubElement(suite, "testcase", classname=f"tine.{kind}", name=name)
        if row.class_ == "same-outcome" and row.reason:
            ElementTree.SubElement(case, "system-out").text = safe(row.reason)
        if tag := failed.get(id(row), "skipped" if row.class_ == "ineligible" else None):
            message = one_line(f"{row.class_}: {experiments.detail(row)}", 300)
            ElementTree.SubElement(case, tag, message=message, type=row.class_).text = _explanation(row)
    text = ElementTree.tostring(root, "unicode", xml_declaration=True)
    return re.sub("[\ufffe\uffff]", "\ufffd", text).encode()  # XML 1.0 has no such characters.


def markdown(kind: str, result: Gate) -> bytes:
    def code(text: str) -> str:
        line = one_line(text, 300).replace("|", "\\|")
        fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
        return f"{fence} {line} {fence}" if line else ""

    lines = [f"## tine {kind} {'passed' if result.ok else 'failed'}", "", experiments.counts(result.results), ""]
    if rows := [row for row in result.results if row.class_ != "identical" or row in result.failures]:
        lines += ["| Run | Class | What differs |", "| --- | --- | --- |"]
    for row in rows:
        first = f"; {row.divergence.diff[0]}" if row.divergence and row.divergence.diff else ""
        lines.append(f"| {code(row.name)} | {row.class_} | {code(experiments.detail(row) + first)} |")
    return "\n".join([*lines, ""]).encode()


def monitor_checks(history: Path) -> list[dict[str, Any]]:
    """Return the checks in the monitor's history, oldest first."""
    found = read_history(history.read_bytes()) if history.is_file() else ()
    return [check for check in found if check.keys() >= {"time", "results", "alerts"}]
