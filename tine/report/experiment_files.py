"""The results of experiments for programs, as JSON, JUnit XML, Markdown and CSV."""

import re
from collections.abc import Mapping, Sequence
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
from tine.experiments.scoring import FAILING
from tine.experiments.trials import Result
from tine.interop.tables import csv_bytes
from tine.report import documents, experiments, rows, verdicts
from tine.report.text import counted, one_line, safe

_COLUMNS = ("trial", "class", "outcome", "expected", "score", "first_difference", "rerun", "reason")
_CSV_HEADER = ("name", "run", "group", *_COLUMNS, "direction", "changes", "made_up", "scores")
_MAX_COMMENT = 60_000  # GitHub takes 65,536 characters in a comment.
_MAX_LISTED = 20


def document(kind: str, result: object) -> dict[str, Any]:
    return {"experiment": kind, **_plain(result)} | ({"ok": result.ok} if isinstance(result, Gate) else {})


def _plain(value: Any) -> Any:
    if isinstance(value, Run):
        return value.id
    if isinstance(value, Divergence):
        return documents.divergence(value)
    if is_dataclass(value):
        shown = (field.name for field in fields(value) if not (isinstance(value, Result) and field.name[0] == "_"))
        return {name.rstrip("_"): _plain(getattr(value, name)) for name in shown}
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [*map(_plain, sorted(value, key=repr) if isinstance(value, set | frozenset) else value)]
    if isinstance(value, datetime):
        return value.isoformat()
    return value if isinstance(value, str | int | float | None) else repr(value)


def csv(document: dict[str, Any]) -> bytes:
    trials = (
        trial | {"changes": "\n".join(map(rows.change, trial["changes"])), "scores": trial["scores"] or None}
        for trial in trials_in(document)
    )
    return csv_bytes(_CSV_HEADER, ([trial[column] for column in _CSV_HEADER] for trial in trials))


def _explanation(result: Result) -> str:
    found = result.divergence
    lines = [] if found and not found.ending else [safe(rows.detail(result))]
    lines += verdicts.divergence(found) if found else ()
    return click.unstyle("\n".join(filter(None, [*lines, *experiments.notes(result)])))


def junit(kind: str, result: Gate) -> bytes:
    failed = {id(failure): "error" if failure.class_ == "error" else "failure" for failure in result.failures}
    totals = {f"{tag}s": str([*failed.values()].count(tag)) for tag in ("failure", "error")}
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", totals, name=f"tine {kind}", tests=str(len(result.results)))
    for row in result.results:
        name = one_line(row.name) + (f"[{row.trial}]" if row.trial else "")
        case = ElementTree.SubElement(suite, "testcase", classname=f"tine.{kind}", name=name)
        told: list[str] = [row.direction] if row.direction in ("improved", "regressed") else []
        told += [safe(row.reason)] if row.class_ == "same-outcome" and row.reason else []
        if told := told + experiments.notes(row):
            ElementTree.SubElement(case, "system-out").text = "\n".join(told)
        if tag := failed.get(id(row), "skipped" if row.class_ == "ineligible" else None):
            message = one_line(
                f"{row.class_}: {'; '.join(filter(None, [rows.detail(row), *experiments.notes(row)]))}", 300
            )
            ElementTree.SubElement(case, tag, message=message, type=row.class_).text = _explanation(row)
    text = ElementTree.tostring(root, "unicode", xml_declaration=True)
    return re.sub("[\ufffe\uffff]", "\ufffd", text).encode()  # XML 1.0 has no such characters.


def markdown(kind: str, result: Gate) -> bytes:
    """Write a comment for a pull request. Each cause has one row, and the failures come first."""
    verdict = f"passed{experiments.caveats(result.results)}" if result.ok else "failed"
    lines = [f"## tine {kind} {verdict}", "", rows.counts(result.results), ""]
    if summary := [f"- {label or 'score'}: {_code(text)}" for label, text in experiments.summary(result)]:
        lines += [*summary, ""]
    failed = {*map(id, result.failures)}
    others = [row for row in result.results if id(row) not in failed and row.class_ != "identical"]
    if groups := [*rows.by_cause(result.failures), *rows.by_cause(others)]:
        lines += ["| Run | Class | What differs |", "| --- | --- | --- |"]
    size = sum(map(len, lines))
    for n, group in enumerate(groups):
        line = _table_row(group, is_failure=id(group[0]) in failed)
        if (size := size + len(line)) > _MAX_COMMENT:
            lines += ["", f"There is no room for {counted(sum(map(len, groups[n:])), 'more run')}."]
            break
        lines.append(line)
    return "\n".join([*lines, ""]).encode()


def _table_row(group: Sequence[Result], *, is_failure: bool) -> str:
    row, found = group[0], group[0].divergence
    names = " ".join(_code(each.name) for each in group[:_MAX_LISTED]) + (" …" if group[_MAX_LISTED:] else "")
    runs = f"<details><summary>{len(group)} runs</summary>{names}</details>" if group[1:] else names
    told = [rows.detail(row) + (f"; {found.diff[0]}" if found and found.diff else ""), *experiments.notes(row)]
    more = [f"and {len(told) - _MAX_LISTED} more"] if told[_MAX_LISTED:] else []
    class_ = f"{row.class_}, {row.direction}" if row.direction in ("improved", "regressed") else row.class_
    class_ += ", fails" if is_failure and row.class_ not in FAILING else ""
    return f"| {runs} | {class_} | {'<br>'.join([*filter(None, map(_code, told[:_MAX_LISTED])), *more])} |"


def _code(text: str) -> str:
    line = one_line(text, 600).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if line else ""


def monitor_checks(history: Path) -> list[dict[str, Any]]:
    """Return the checks in the monitor's history, oldest first."""
    found = read_history(history.read_bytes()) if history.is_file() else ()
    return [check for check in found if check.keys() >= {"time", "results", "alerts"}]
