"""What an audit's page opens with: each governed action on one row, and each change of state."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tine.api.audit.account import Audit, AuditEntry
from tine.history.changes import changes


@dataclass(frozen=True)
class Action:
    n: int  # Its first step.
    facts: dict[str, Any]  # The details of its own steps, the later over the earlier.
    ruling: dict[str, Any]
    is_dispatched: bool

    @property
    def is_refused(self) -> bool:
        return self.ruling.get("decision") == "deny" or self.facts.get("approved") is False


@dataclass(frozen=True)
class StateChange:
    n: int
    path: str
    sides: tuple[str, str] | None  # Before and after. Without them, `path` is the whole change in marks.


def actions(audit: Audit) -> Iterator[Action]:
    for own in _own_steps(audit):
        facts = {name: fact for entry in own for name, fact in entry.details.items()}
        ruling = next((entry.details for entry in reversed(own) if "decision" in entry.details), {})
        yield Action(own[0].n, facts, ruling, any(entry.name.startswith("dispatch ") for entry in own))


def state_changes(audit: Audit) -> Iterator[StateChange]:
    for own in _own_steps(audit):
        before = next((entry.details.get("state", {}) for entry in own if "state_hash" in entry.details), None)
        for entry in own:
            told = entry.details.get("state_changes", [])
            found = list(changes("state", before, entry.details.get("state", {}))) if told else []
            # The state can move between resolving an action and dispatching it, and the entries hold only the first.
            if [f"{change.path}: {change}" for change in found] != told:
                yield from (StateChange(entry.n, text, None) for text in told)
                continue
            for change in found:
                old, new = ("".join(text for op, text in change.parts if op != other) for other in ("added", "removed"))
                yield StateChange(entry.n, change.path, (old, new))


def _own_steps(audit: Audit) -> Sequence[Sequence[AuditEntry]]:
    """Group the entries by their action, without the calls that its handler made."""
    groups: dict[str, list[AuditEntry]] = defaultdict(list)
    for entry in audit.entries:
        if entry.action and entry.kind in ("action", "policy", "approval"):
            groups[entry.action].append(entry)
    return list(groups.values())
