"""An audit as JSON, terminal text, Markdown and HTML. In none of them can recorded text act as markup."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import click

from tine.api.audit.account import Audit, AuditEntry
from tine.report import audit_summary
from tine.report.pages import page
from tine.report.text import bold, dim, one_line, safe, strict_json, value
from tine.report.verification import document as verification_document
from tine.report.verification import erasure

_INLINE = 100
_LABEL_WIDTH = 14
_TONES = {"good": "green", "warn": "yellow", "bad": "red"}


@dataclass(frozen=True)
class Fact:
    label: str
    text: str
    alarm: str = ""  # A word that makes it stand out.

    @property
    def is_block(self) -> bool:
        return "\n" in self.text


@dataclass(frozen=True)
class Section:
    title: str
    rows: Sequence[Fact] = ()
    entries: Sequence[tuple[AuditEntry, Sequence[Fact]]] = ()


def document(audit: Audit | list[Audit]) -> dict[str, Any]:
    """A list holds the accounts of a session's runs, in order."""
    if isinstance(audit, list):
        return {"runs": [*map(document, audit)]}
    entries = [*map(asdict, audit.entries)]
    return vars(audit) | {"entries": entries, "verification": verification_document(audit.verification)}


def html(*audits: Audit) -> str:
    accounts = [(audit, _title(audit), *_standing(audit), _sections(audit)) for audit in audits]
    title = _title(audits[0]) if len(audits) == 1 else f"Audit of {len(audits)} runs"
    return page("audit.html", title=title, accounts=accounts, citation=_citation, summarise=audit_summary, text=value)


def markdown(audit: Audit) -> str:
    parts = [f"# {_title(audit)}", audit.statement, f"**{_standing(audit)[1]}**"]
    for section in (_summary(audit), *_sections(audit)):
        parts += [f"## {section.title}", _bullets(section.rows)]
        for entry, rows in section.entries:
            parts += [f"### {entry.n}. {_code(entry.kind)} {_code(entry.name)}", _citation(entry), _bullets(rows)]
    return "\n\n".join(filter(None, parts)) + "\n"


def terminal(audit: Audit) -> Iterator[str]:
    tone, standing = _standing(audit)
    yield from (bold(_title(audit)), audit.statement, bold(standing, _TONES[tone]))
    for section in (_summary(audit), *_sections(audit)):
        yield f"\n{bold(section.title.upper())}"
        yield from _lines(section.rows)
        for entry, rows in section.entries:
            yield f"\n{bold(one_line(f'{entry.n}. {entry.kind}: {entry.name}'), 'cyan')}  {dim(_citation(entry))}"
            yield from _lines(rows)


def rendered(audit: Audit | list[Audit], form: str) -> str:
    """Return the whole text of a file in one of the four forms."""
    if form == "json":
        return strict_json(document(audit), indent=2) + "\n"
    audits = audit if isinstance(audit, list) else [audit]
    if form == "text":
        return "\n".join(click.unstyle("\n".join(terminal(each))) + "\n" for each in audits)
    return html(*audits) if form == "html" else "\n".join(map(markdown, audits))


def _title(audit: Audit) -> str:
    return f"Audit of {f'step {audit.focus} of ' if audit.focus else ''}run {audit.run[:12]}"


def _citation(entry: AuditEntry) -> str:
    parts = (f"id {entry.id[:12]}", entry.time, entry.action and f"action {entry.action[:12]}")
    return ", ".join(filter(None, parts))


def _standing(audit: Audit) -> tuple[str, str]:
    found = audit.verification
    if not found.intact:
        return "bad", "The record is damaged or has been altered."
    if not found.ok:
        return "bad", "The record is intact, but none of the given keys has signed it."
    erased = " Some payloads are erased." if found.erased else ""
    if found.trusted:
        return "good", f"The record is intact, and signed by a trusted key.{erased}"
    signed = "signed by a key that was not checked" if found.signed else "unsigned"
    return "warn", f"The record is intact, and {signed}: that does not show who made it.{erased}"


def _summary(audit: Audit) -> Section:
    """A page has the same in tables."""
    actions = [Fact(f"step {a.n}", str(a), "DENIED" if a.is_refused else "") for a in audit_summary.actions(audit)]
    breaches = [Fact("breach", breach, "BREACH") for breach in audit.breaches]
    return Section("Summary", [*breaches, *(actions or [Fact("actions", "None is recorded.")]), *_changes(audit)])


def _changes(audit: Audit) -> list[Fact]:
    effects = [(effect["step"], "{what} ({status})".format(**effect)) for effect in audit_summary.effects(audit)]
    states = [(n, audit_summary.before_and_after(change)) for n, change in audit_summary.state_changes(audit)]
    return [Fact(f"step {n}", text) for n, text in sorted(effects + states, key=lambda each: each[0])]


def _sections(audit: Audit) -> list[Section]:
    changes = _changes(audit)
    privacy = [
        Fact(found["fate"].replace("_", " "), f"{found['mark']}, in step {_ranges(found['steps'])}. {found['meaning']}")
        for found in audit.privacy
    ]
    notes = [Fact(note["kind"], f"{note['time']} {value(note['body'])}") for note in audit.notes]
    sections = [
        Section("The run", _rows({"run": audit.run} | audit.about)),
        Section("What happened", entries=[(entry, _rows(entry.details)) for entry in audit.entries]),
        Section("Output of the run", _rows(audit.output)),
        Section("What changed", changes or [Fact("nothing", "No effect and no change of state is recorded here.")]),
        Section("Verification", list(_verification(audit))),
        Section("Personal data", privacy),
        Section("Not captured", [Fact(f"{n}.", text) for n, text in enumerate(audit.not_captured, 1)]),
        Section("Later notes, which no signature of the run covers", notes),
    ]
    return [section for section in sections if section.rows or section.entries]


def _verification(audit: Audit) -> Iterator[Fact]:
    found = audit.verification
    yield from (Fact("damaged", problem) for problem in found.problems)
    if found.intact:
        yield Fact("intact", f"All {found.objects:,} objects match their hashes.")
    if found.erased:
        yield Fact("erased", erasure(found))
    for signature in found.signatures:
        trust = "trusted" if signature.trusted else "not among the trusted keys"
        yield Fact("signed" if signature.kind == "signature" else "replayed", f"by key {signature.key}, {trust}")
    yield from (Fact("breach", breach) for breach in audit.breaches)
    yield Fact("to check", f"tine verify {audit.run[:12]} --key PUBLIC")


def _ranges(numbers: Sequence[int]) -> str:
    return ", ".join(map(str, numbers)) if len(numbers) < 6 else f"{numbers[0]} and {len(numbers) - 1} later ones"


def _rows(details: dict[str, Any]) -> list[Fact]:
    rows: list[Fact] = []
    for name, found in details.items():
        if name == "messages":
            for message in found:
                texts = [message.get("text", ""), *map(_tool_call, message.get("tool_calls", ()))]
                others = [key for key in message if key not in ("role", "name", "text", "tool_calls")]
                texts += [f"{key.replace('_', ' ')}: {_text(message[key])}" for key in others]
                rows.append(
                    Fact(f"{message['role']} {message.get('name', '')}".strip(), "\n".join(filter(None, texts)))
                )
        elif name == "tool_calls":
            rows += [Fact("tool call", _tool_call(call)) for call in found]
        elif name in ("code", "files_read", "code_kept", "basis"):
            rows += [Fact(name.replace("_", " "), f"{key}: {text}") for key, text in found.items()]
        elif name == "changed":
            rows += [Fact("changed", audit_summary.before_and_after(change)) for change in found]
        elif name != "state_changes":  # That says the same in marks.
            rows.append(Fact(name.replace("_", " "), _text(found)))
    return rows


def _tool_call(call: dict[str, Any]) -> str:
    return f"{call['name']}({value(call['arguments'])})"


def _text(found: Any) -> str:
    if isinstance(found, bool):
        return "yes" if found else "no"
    text = value(found).removesuffix("\n")
    return text if isinstance(found, str) or len(text) <= _INLINE else json.dumps(found, indent=2, ensure_ascii=False)


def _lines(rows: Sequence[Fact]) -> Iterator[str]:
    """Mark each line of a longer text with a bar, so that none can pass for a line of the account."""
    for row in rows:
        for n, line in enumerate(safe(row.text).split("\n")):
            label = one_line("" if n else row.label).ljust(_LABEL_WIDTH)
            alarm = bold(f"{row.alarm} ", "red") if row.alarm and not n else ""
            yield f"  {dim(label)} {alarm}{dim('│ ') if row.is_block else ''}{line}".rstrip()


def _bullets(rows: Sequence[Fact]) -> str:
    lines = []
    for row in rows:
        label = row.label if re.fullmatch("[a-z][a-z0-9 ]*", row.label) else _code(row.label)
        label += f", **{row.alarm}**" if row.alarm else ""
        if row.is_block:
            fence = _fence(row.text, 3)
            lines += [f"- {label}:", *(f"  {line}" for line in (f"{fence}text", *safe(row.text).split("\n"), fence))]
        else:
            lines.append(f"- {label}: {_code(row.text)}")
    return "\n".join(lines)


def _code(text: str) -> str:
    fence, padding = _fence(text, 1), " " if "`" in text or not text else ""
    return f"{fence}{padding}{one_line(text)}{padding}{fence}"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
