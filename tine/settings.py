"""Reads settings from the nearest `tine.toml` or `[tool.tine]` in `pyproject.toml`, and then from the environment."""

import os
from pathlib import Path
from typing import Any

import msgspec

from tine.errors import InputError
from tine.objects.model import DECLARED_TOOL, Declared
from tine.store.text_files import MAX_TEXT_BYTES, read_text, text_start


class Settings(msgspec.Struct, forbid_unknown_fields=True):
    store: str | None = None
    app: str | None = None
    sign: str | None = None
    max_cost: float | None = None
    strict: bool = False
    keep_code: bool = False
    may_vary: list[str] = []
    read_only: list[str] = []
    secrets: list[str] = []
    redact: list[str] = []
    volatile: list[str] = []
    ignore: list[str] = []
    tools: list[str] = []
    read_only_tools: list[str] = []
    harnesses: dict[str, list[str]] = {}
    stubs: dict[str, Any] = {}

    def __post_init__(self) -> None:
        for name in (*self.tools, *self.read_only_tools):
            if not DECLARED_TOOL.fullmatch(name):
                raise ValueError(f'{name!r} names no function: write "module:function" or "module:Class.method"')

    @property
    def declared(self) -> Declared | None:
        lists = self.ignore, self.tools, self.read_only_tools
        return Declared(*lists) if any(lists) else None


def load() -> Settings:
    path, table = nearest_table()
    fields = {name.replace("-", "_"): value for name, value in table.items()}
    for name in ("store", "sign"):
        if isinstance(fields.get(name), str):
            fields[name] = str(path.parent / os.path.expanduser(fields[name]))
    settings = _checked(fields, str(path), strict=True)
    for name in ("store", "app", "sign", "max_cost"):
        variable = f"TINE_{name.upper()}"
        if value := os.environ.get(variable):
            setattr(settings, name, getattr(_checked({name: value}, variable, strict=False), name))
    return settings


def _checked(fields: dict[str, Any], where: str, strict: bool) -> Settings:
    try:
        return msgspec.convert(fields, Settings, strict=strict)
    except msgspec.ValidationError as error:
        raise InputError(f"{where}: {error}", f"the settings are {', '.join(Settings.__struct_fields__)}") from None


def nearest_table() -> tuple[Path, dict[str, Any]]:
    here = Path.cwd()
    for path in (folder / name for folder in (here, *here.parents) for name in ("tine.toml", "pyproject.toml")):
        if not os.path.isfile(path):
            continue
        own = path.name == "tine.toml"
        # A pyproject.toml that does not mention tine is not parsed, so a fault in it stops no command.
        if own or "tine" in text_start(path, MAX_TEXT_BYTES).partition("[tool")[2]:
            document = _parsed(path)
            nested = document["tool"].get("tine") if isinstance(document.get("tool"), dict) else None
            if isinstance(nested, dict) or own:
                return path, nested if isinstance(nested, dict) else document
    return here, {}


def _parsed(path: Path) -> dict[str, Any]:
    import tomllib

    try:
        return tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}", "mend that line") from None
