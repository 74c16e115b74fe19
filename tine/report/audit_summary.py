"""What an audit opens with: each governed action on one row, each effect, and each change of state."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tine.api.audit.account import Audit, AuditEntry, Json
from tine.report.text import one_line, value

_SENT_WIDTH = 200


@dataclass(frozen=True)
class Action:
    n: int  # Its first step.
    facts: dict[str, Any]  # The details of its own steps, the later over the earlier.
    ruling: dict[str, Any]
    is_dispatched: bool

    @property
    def is_refused(self) -> bool:
        return self.ruling.get("decision") == "deny" or self.facts.get("approved") is False

    def __str__(self) -> str:
        facts, ruling = self.facts, self.ruling
        why = ruling.get("reason") or facts.get("invalid")
        decided = [ruling.get("decision", "no decision is recorded"), ruling.get("rule"), why and f"({why})"]
        told = [" ".join(filter(None, decided))]
        if "approved" in facts:
            told += [f"{'approved' if facts['approved'] else 'refused'} by {facts.get('by', '')}"]
            told += [f"signed with {facts['signed_with']}"]
            told += [f"it does not count: {facts['does_not_count']}"] if "does_not_count" in facts else []
        elif ruling.get("decision") == "escalate":
            told += ["no answer in this record"]
        told += ["dispatched" if self.is_dispatched else "not dispatched"]
        told += [f"failed: {value(facts['error'])}"] if self.is_dispatched and "error" in facts else []
        told += ["partly erased"] if "erased" in facts else []
        return f"{facts.get('action', 'not recorded')} {value(facts.get('arguments', ''))}: {'; '.join(told)}"


def actions(audit: Audit) -> Iterator[Action]:
    for own in _own_steps(audit):
        facts = {name: fact for entry in own for name, fact in entry.details.items()}
        ruling = next((entry.details for entry in reversed(own) if "decision" in entry.details), {})
        yield Action(own[0].n, facts, ruling, any(entry.name.startswith("dispatch ") for entry in own))


def effects(audit: Audit) -> list[Json]:
    """Return each with the start of what it `sent`."""
    sent = {entry.n: entry.details.get("sent", entry.details.get("given", "")) for entry in audit.entries}
    found = (change for change in audit.changes if change["status"] != "state")
    return [change | {"sent": one_line(value(sent.get(change["step"], "")), _SENT_WIDTH)} for change in found]


def state_changes(audit: Audit) -> list[tuple[int, Json]]:
    """Return each with its step. A change has `path`, `before` and `after`."""
    return [(entry.n, change) for entry in audit.entries for change in entry.details.get("changed", ())]


def before_and_after(change: Json) -> str:
    return f"{change['path']}: {change['before'] or '(nothing)'} → {change['after'] or '(nothing)'}"


def _own_steps(audit: Audit) -> Sequence[Sequence[AuditEntry]]:
    """Group the entries by their action, without the calls that its handler made."""
    groups: dict[str, list[AuditEntry]] = defaultdict(list)
    for entry in audit.entries:
        if entry.action and entry.kind in ("action", "policy", "approval"):
            groups[entry.action].append(entry)
    return list(groups.values())
