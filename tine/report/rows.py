"""The words for the rows of a gate, an eval or an A/B test, which every format shares."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tine.experiments.trials import Result
from tine.history.changes import Change, word_diff
from tine.report.text import counted, one_line, set_apart, value

Json = Mapping[str, Any]

_LONGEST_VALUE = 160


def detail(result: Result) -> str:
    if result.turns:
        flips = ((n, turn) for n, turn in enumerate(result.turns, 1) if turn.class_ == "outcome-flip")
        told = [f"in turn {n}, {detail(turn)}" for n, turn in flips]
        if result.played is not None:  # Its turns do not line up with the recorded ones.
            told = [f"{value(result.expected)} → {value(result.outcome)}"] if result.flipped else []
        return "; ".join(filter(None, [result.reason, *told]))
    step = f"step {result.first_difference}: " if result.first_difference else ""
    if result.class_ == "outcome-flip" and result.flipped and not (result.of_dataset and result.reason):
        return f"{step}{value(result.expected)} → {value(result.outcome)}"
    return step + result.reason if result.reason else ""


def counts(results: Sequence[Result]) -> str:
    return ", ".join(f"{n} {class_}" for class_, n in Counter(result.class_ for result in results).most_common())


def change(found: Json) -> str:
    """Describe a change with both its values. Long texts are cut round what differs."""
    turn = f"turn {found['turn']}, " if found["turn"] else ""
    where, old, new = " ".join(filter(None, [found["where"], found["field"]])), found["old"], found["new"]
    sides = [json.dumps(side, ensure_ascii=False) for side in (old, new)]
    if found["kind"] != "changed":
        return one_line(f"{turn}{found['kind']} {where}: {sides[found['kind'] == 'added']}", 4 * _LONGEST_VALUE)
    is_long = max(map(len, sides)) > _LONGEST_VALUE
    parts = [(op, one_line(text, _LONGEST_VALUE)) for op, text in word_diff(*sides)] if is_long else []
    both = one_line(Change("", parts), 8 * _LONGEST_VALUE) if is_long else " → ".join(sides)
    return one_line(f"{turn}{where}: {both}{' (may vary)' if found['may_vary'] else ''}")


def notes(row: Json) -> Iterator[str]:
    """Yield what a row has to say beyond its class. An earlier tine's results lack these keys."""
    yield from map(change, sorted(row.get("changes", ()), key=lambda found: found["may_vary"]))
    yield from (one_line(f"does not hold: {name}", 300) for name in row.get("unmet", ()))
    if n := row.get("made_up"):
        yield f"{counted(n, 'answer')} made up"


def caveats(rows: Sequence[Json]) -> str:
    """Return what must follow "passed", if the rows do not merely repeat their recordings."""
    firm = sum(any(not found["may_vary"] for found in row.get("changes", ())) for row in rows)
    free = sum(bool(row.get("changes")) for row in rows) - firm
    made_up = sum(bool(row.get("made_up")) for row in rows)
    told = {"changed effects or results": firm, "changes that may vary": free, "made-up answers": made_up}
    listed = " and ".join(f"{words} in {n} of {len(rows)}" for words, n in told.items() if n)
    return f" with {listed}" if listed else ""


def directions(results: Sequence[Result]) -> str:
    found = Counter(result.direction for result in results if result.direction)
    wrong = sum(result.direction == "unchanged" and result.score == 0 for result in results)
    told = ", ".join(f"{n} {direction}" for direction, n in found.most_common())
    return told + (f" ({wrong} still not as wanted)" if wrong else "")


def by_cause(results: Sequence[Result]) -> list[list[Result]]:
    """Group the rows that tell the same story, with the largest group first."""
    groups = defaultdict(list)
    for result in results:
        groups[result.class_, result.direction, *result.unmet, _cause(result)].append(result)
    return sorted(groups.values(), key=len, reverse=True)


def _cause(result: Result) -> str:
    """One edit shows as the same changed words, wherever they stand in each run's request."""
    found = result.divergence
    if found and found.diff and not found.ending:
        edits = {(re.sub(r"\[\d+]", "", c.path), *(part for part in c.parts if part[0] != "same")) for c in found.diff}
        return repr(sorted(edits))
    return repr([re.sub(r"^step \d+: ", "", detail(result)), result.changes, result.made_up])


def side(edits: Mapping[str, Any], other: Mapping[str, Any], width: int) -> str:
    """Name one side of an A/B by what sets it apart from the other."""
    if list(edits) == ["model"]:
        return one_line(edits["model"], width)
    told = (f"{name}={set_apart(given, [other.get(name, given)], width)}" for name, given in edits.items())
    return one_line("  ".join(told)) or "nothing changed"
