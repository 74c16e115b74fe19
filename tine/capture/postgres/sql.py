"""What a piece of SQL does, as far as its words tell. Whatever is not known to be harmless is a write."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

# A "setting" lasts as long as the connection, and changes no data. "control" begins or undoes a transaction.
Role = Literal["read", "setting", "control", "write"]

_TOKEN = re.compile(
    r"""--[^\n]*|/\*|e'(?:[^'\\]|\\.|'')*'|'[^']*'|"[^"]*"|(\$(?:[^\W\d]\w*)?\$).*?\1|\w[\w$]*|\S""", re.DOTALL
)
_COMMENT_MARK = re.compile(r"/\*|\*/")
_QUERIES = ("select", "with", "values", "table", "explain", "show", "declare")
_SETTINGS = ("set", "reset", "discard", "prepare", "deallocate", "declare", "fetch", "move", "close", "unlisten")
_CONTROL = ("begin", "start", "savepoint", "release", "rollback", "abort")
_WRITING = re.compile(
    r"\b(insert|(?<!for )(?<!key )update|delete|merge|into|create|execute|refresh)\b(?! \()"
    r"|\b(nextval|setval|pg_notify|pg_\w*advisory(?!_unlock_all)\w*|pg_\w+_backend|pg_reload_conf|pg_stat_reset\w*|pg_\w*slot\w*"
    r"|pg_logical_emit_message|pg_switch_wal|pg_promote|lo_(?!get)\w+|lowrite|dblink\w*) \("
)
_COPYING_OUT = re.compile(r"copy .* to stdout\b")
_TWO_PHASE = re.compile(r"(prepare transaction|(commit|rollback) prepared)\b")
_OF_THE_CONNECTION = re.compile(r"\bcreate (\w+ )*?temp(orary)?\b|\binto temp|\bpg_temp\b|\bpg_(try_)?advisory_lock")
_CALL = re.compile(
    r"\b(?!(select|from|join|where|and|or|not|in|on|as|any|all|exists|values|over|filter|using|by|cast|coalesce"
    r"|count|sum|min|max|avg|lower|upper|now|version|current_schema|current_setting|set_config"
    r"|pg_advisory_unlock_all) )[^\W\d]\w* \("
)
_TABLE = re.compile(r"\b(?:into|update|from|table|truncate|^copy)(?: (?:table|only|if|not|exists))* ((?:\w+ \. )?\w+)")
# Django and SQLAlchemy name a cursor or a savepoint after the address of an object or a thread.
_MADE_UP = re.compile(
    r'\A((?:declare|fetch|move|close|show cursor|savepoint|release|rollback)\b[\w ]*?"?\w*?)[0-9a-f]{9,}', re.IGNORECASE
)
_COUNTED = re.compile(r"(?<=__asyncpg_savepoint_)[0-9a-f]+")  # asyncpg counts the names that the process has made.
_PASSWORD = re.compile(r"\b(?:create|alter)\s+(?:role|user)\b[^;]*?\bpassword\s+e?'((?:[^']|'')+)'", re.IGNORECASE)


@dataclass(frozen=True)
class Statement:
    """A text that is sent whole, which may hold several commands. `native` is what the driver needs to send it."""

    sql: str
    parameters: Any = None
    native: Any = None

    @cached_property
    def compared(self) -> str:
        """The text, without what differs in every process."""
        return _MADE_UP.sub(r"\1ID", _COUNTED.sub("ID", self.sql))

    @cached_property
    def commands(self) -> list[str]:
        """Each command in lower case, without comments or the content of strings, and with spaces between tokens."""
        text, position = self.compared.lower(), 0
        tokens = []
        while found := _TOKEN.search(text, position):
            token, position = found.group(), found.end()
            if token == "/*":
                position = _end_of_comment(text, position)
            elif token.startswith('"'):
                tokens.append(re.sub(r"\W", "_", token[1:-1]))
            elif not token.startswith("--"):
                tokens.append("''" if token.endswith("'") or found.group(1) else token)
        return [command for each in " ".join(tokens).split(";") if (command := each.strip("( "))]

    @cached_property
    def verbs(self) -> list[str]:
        return [command.partition(" ")[0] for command in self.commands]

    @cached_property
    def role(self) -> Role:
        roles = {_role(command) for command in self.commands} or {"read"}
        return "setting" if roles == {"read", "setting"} else roles.pop() if len(roles) == 1 else "write"

    @property
    def title(self) -> str:
        """The verb and the first table, such as "insert orders"."""
        table = _TABLE.search(self.commands[0]) if self.commands else None
        return " ".join([*dict.fromkeys(self.verbs), *([table.group(1).replace(" ", "")] if table else [])])

    @property
    def cursor(self) -> str | None:
        """The name of the cursor that it declares or reads."""
        words = self.commands[0].split() if len(self.commands) == 1 else [""]
        if words[0] == "declare":
            return "".join(words[1:2])
        return words[-1] if words[0] in ("fetch", "move") or words[:2] == ["show", "cursor"] else None

    @property
    def is_query(self) -> bool:
        """Whether it computes rows, and so may run a function that writes."""
        return any(verb in (*_QUERIES, "fetch", "move") for verb in self.verbs) or self._has(_COPYING_OUT)

    @property
    def may_write_unseen(self) -> bool:
        return self.role != "write" and self.is_query and self._has(_CALL)

    @property
    def returns_rows(self) -> bool:
        return self.is_query or self._has(re.compile(r"\breturning\b"))

    @property
    def dies_with_connection(self) -> bool:
        """Whether it makes a temporary table or takes a lock, which a commit does not keep."""
        return self._has(_OF_THE_CONNECTION)

    @property
    def ends_transaction(self) -> bool:
        return self._has(re.compile(r"^(commit|end|abort|prepare transaction|rollback(?!( \w+)? to ))\b"))

    @property
    def passwords(self) -> list[str]:
        return _PASSWORD.findall(self.sql)

    def _has(self, pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.search, self.commands))


class Description(Statement):
    """Asks for the types of a statement's parameters and columns, and executes nothing."""

    @cached_property
    def commands(self) -> list[str]:
        return ["describe"]

    @cached_property
    def role(self) -> Role:
        return "read"

    @property
    def title(self) -> str:
        return f"describe {Statement(self.sql).title}"


def _role(command: str) -> Role:
    verb = "select" if _COPYING_OUT.match(command) else command.partition(" ")[0]
    if _TWO_PHASE.match(command) or (verb in _QUERIES and _WRITING.search(command)):
        return "write"
    if verb in _SETTINGS or (verb in _QUERIES and "set_config (" in command):
        return "setting"
    return "read" if verb in _QUERIES else "control" if verb in _CONTROL else "write"


def _end_of_comment(text: str, position: int) -> int:
    """Comments nest."""
    depth = 1
    for mark in _COMMENT_MARK.finditer(text, position):
        depth += 1 if mark.group() == "/*" else -1
        if not depth:
            return mark.end()
    return len(text)
