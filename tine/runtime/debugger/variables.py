"""The variables of the program's own frames, as short text without credentials."""

import re
import reprlib
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType

from tine.engine import frames
from tine.engine.engine import Engine
from tine.objects.codec import escape_surrogates
from tine.privacy.secret_patterns import KNOWN_KEY, is_a_known_key
from tine.runtime.debugger.base import Debugger
from tine.runtime.debugger.channel import Frame, Seen
from tine.runtime.debugger.looking import looking
from tine.runtime.debugger.stack import Stack, is_own

_MOST_FRAMES, _MOST_VARIABLES, _LONGEST = 20, 50, 300

_repr = reprlib.Repr()
_repr.maxlevel = 4
_repr.maxdict = _repr.maxlist = _repr.maxtuple = _repr.maxset = _repr.maxfrozenset = _repr.maxdeque = 12
# A credential that is cut in two is no longer found, so text is cut short only after it is scrubbed.
_repr.maxstring = _repr.maxother = _repr.maxlong = 50_000


class Reader(Debugger):
    """Sends the variables at the first stop, and ends the replay."""

    def at_step(self, n: int, name: str, frames: Stack) -> None:
        self.at_failed("", frames, None)

    def at_failed(self, why: str, frames: Stack, error: BaseException | None) -> None:
        with looking(self.engine):
            seen = Seen(_described(self.engine, frames))
        self.channel.send(seen)
        self.halt()

    def at_breakpoint(self, frame: FrameType) -> None:
        pass


def _described(engine: Engine, stack: Stack) -> list[Frame]:
    """Describe the program's own frames, the innermost first."""
    own = [(frame, line) for frame, line in reversed(stack) if is_own(frame)][:_MOST_FRAMES]
    texts = [_texts(frame) for frame, _ in own]
    for _ in range(2):  # One variable's name may tell that another holds a credential.
        texts = [{name: _scrubbed(engine, name, text) for name, text in each.items()} for each in texts]
    return [
        Frame(
            frames.relative(frame.f_code.co_filename, engine.folder),
            line,
            escape_surrogates(frame.f_code.co_qualname),
            {name: text[:_LONGEST] + "..." * (len(text) > _LONGEST) for name, text in each.items()},
        )
        for (frame, line), each in zip(own, texts, strict=True)
    ]


def _texts(frame: FrameType) -> dict[str, str]:
    data = [(str(name), value) for name, value in list(frame.f_locals.items()) if _is_data(str(name), value)]
    texts = {name: _text(value) for name, value in data[-_MOST_VARIABLES:]}
    return texts | ({"...": f"{len(data) - len(texts)} more"} if len(data) > len(texts) else {})


def _is_data(name: str, value: object) -> bool:
    kinds = (ModuleType, type, FunctionType, BuiltinFunctionType)
    return not (name.startswith("__") or issubclass(type(value), kinds))


def _text(value: object) -> str:
    try:
        return _repr.repr(value)
    except BaseException:  # Its `__repr__` may have made a call, which is blocked.
        return f"<{type(value).__name__}>"


def _scrubbed(engine: Engine, name: str, text: str) -> str:
    for key in filter(is_a_known_key, re.findall(KNOWN_KEY, text)):
        engine.credentials.hide(key)
    found = engine.credentials.body((), escape_surrogates(f"{name} = {text}").encode(), search_fields=True)
    return found.decode(errors="replace").partition(" = ")[2]
