"""`tine.init`, which sets up a project. It only adds lines, so the user's files keep all that they hold."""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tine import settings
from tine.errors import InputError

_DRIVER = "diff.tine.textconv"
_CONVERTS = " -P -m tine textconv"  # With -P, no module of the checkout is imported in place of tine's.
_GIT_FILES = (Path(".gitignore"), Path(".gitattributes"))
_BYTE_ORDER_MARK = "\ufeff"


@dataclass(frozen=True)
class SetUp:
    """What `init` did. `written` has the files that it made or changed, and `notes` says what it left."""

    written: Sequence[Path]
    notes: Sequence[str]


def init() -> SetUp:
    """Set up the working folder: strict settings, .gitignore, and a text form of `.tine` files for `git diff`."""
    here, notes = Path.cwd(), list[str]()
    path, table = settings.nearest_table()
    files = [_TextFile(each) for each in (here / "tine.toml" if path == here else path, *_GIT_FILES)]
    toml, ignored, attributes = files
    if "strict" not in table:
        toml.text = _made_strict(toml)
    elif table["strict"] is not True:
        notes.append(f"{toml.path.name} sets strict already, and stays as it is")
    ignored.add_line(".tine/", unless=r"!?(/|\*\*/)?\.tine(/\*?)?")
    attributes.add_line("*.tine -text diff=tine", unless=r"\*\.tine\s(.*\s)?diff=tine(\s.*)?")
    written = [file.path for file in files if file.save()]

    config, driver = _git("rev-parse", "--git-path", "config"), _git("config", "--get", _DRIVER)
    ours = shlex.quote(sys.executable) + _CONVERTS  # git does not run in the project's environment.
    if config is None:
        notes.append("git finds no repository here: run `tine init` again after `git init`, for the diff driver")
    elif driver and not driver.endswith(_CONVERTS):
        notes.append(f"git's {_DRIVER} is set already, and stays as it is")
    elif driver != ours:
        if _git("config", "--local", "--replace-all", _DRIVER, ours) is None:
            raise InputError(f"git cannot write {config}", "check its permissions, and run `tine init` again")
        written.append(Path(config))
    return SetUp([Path(os.path.relpath(each)) for each in written], notes)


class _TextFile:
    """A file that is written back in its own encoding, with its own line ends."""

    def __init__(self, path: Path) -> None:
        self.path = path
        data = path.read_bytes() if path.exists() else b""
        self._encoding = {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}.get(data[:2], "utf-8")
        try:
            text = data.decode(self._encoding, "surrogateescape")
        except UnicodeDecodeError:
            raise InputError(f"{path} is not text", "save it as UTF-8") from None
        self._mark = _BYTE_ORDER_MARK * text.startswith(_BYTE_ORDER_MARK)
        self.text = self._saved = text.removeprefix(_BYTE_ORDER_MARK)
        self.line_end = "\r\n" if "\r\n" in text else "\n"

    def with_line(self, line: str, at: int) -> str:
        before = self.text[:at]
        return (
            before + self.line_end * bool(before and not before.endswith("\n")) + line + self.line_end + self.text[at:]
        )

    def add_line(self, line: str, unless: str) -> None:
        if not any(re.fullmatch(unless, each.rstrip()) for each in self.text.splitlines()):
            self.text = self.with_line(line, len(self.text))

    def save(self) -> bool:
        """Write in place, which keeps a link and a mode. The text only grows, so nothing is cut off first."""
        if self.text == self._saved:
            return False
        with open(self.path, "r+b" if self.path.exists() else "wb") as file:
            file.write((self._mark + self.text).encode(self._encoding, "surrogateescape"))
        return True


def _made_strict(file: _TextFile) -> str:
    """TOML can write a table in many ways. Take the first edit that parses as the old document with the one new key."""
    wanted = tomllib.loads(file.text)
    nested = wanted["tool"].get("tine") if isinstance(wanted.get("tool"), dict) else None
    (nested if isinstance(nested, dict) else wanted)["strict"] = True
    for text in _edits(file):
        with suppress(tomllib.TOMLDecodeError):
            if _canonical(tomllib.loads(text)) == _canonical(wanted):
                return text
    raise InputError(f"cannot add a setting to {file.path}", "write strict = true among tine's settings yourself")


def _edits(file: _TextFile) -> Iterator[str]:
    text = file.text
    heading = re.match(r"(#.*\n)+[ \t]*\r?\n", text)
    places = [heading.end() if heading else 0, *(found.end() for found in re.finditer(r"(?m)^[ \t]*\[.*\n?", text))]
    for line in ("strict = true", "tine.strict = true", "tool.tine.strict = true"):
        yield from (file.with_line(line, at) for at in places)
    for found in re.finditer(r"""tine["']?\s*=\s*\{""", text):
        yield from (text[: found.end()] + new + text[found.end() :] for new in (" strict = true,", " strict = true "))
    yield file.with_line(file.line_end.join(["", "[tool.tine]", "strict = true"]), len(text))


def _canonical(document: dict[str, Any]) -> str:
    return json.dumps(document, sort_keys=True, default=str)  # As a value, nan would differ from itself.


def _git(*words: str) -> str | None:
    with suppress(OSError):
        done = subprocess.run(["git", *words], capture_output=True)
        return None if done.returncode else os.fsdecode(done.stdout).removesuffix("\n")
    return None
