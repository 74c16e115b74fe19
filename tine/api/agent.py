"""`tine.Agent`: a tool loop for those who have no framework."""

import asyncio
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import Any, Unpack

from tine.agent.images import Image, image_url
from tine.agent.loop import Conversation, Setup, in_thread
from tine.agent.model import Model, OnText
from tine.agent.tools import Tool
from tine.api.production import RecordOptions
from tine.api.run import Run, in_process
from tine.engine import lanes
from tine.engine.engine import Engine
from tine.engine.session import Session
from tine.errors import AgentError, InputError
from tine.objects.ids import short
from tine.providers.base import Message
from tine.runtime.embedded import Options
from tine.runtime.entry import EntryCall, loader_arguments


@dataclass(frozen=True)
class AgentResult:
    """An agent's answer. `messages` is the `history` for a next turn.

    `run` is None inside a larger recording, and if nothing was kept.
    """

    text: str
    messages: Sequence[Message]
    run: Run | None

    @property
    def finish(self) -> str | None:
        """The provider's reason for ending the answer. With `max_tokens` or `length`, `text` is cut short."""
        return self.messages[-1].finish


class Agent:
    """A model and its tools, in a loop that records each conversation as a run.

    Each tool is an effect, unless it is declared with `@tine.tool(read_only=True)` or `@tine.retrieval`.
    The remaining keywords are those of `tine.record`.
    """

    def __init__(
        self,
        model: str,
        system: str | None = None,
        tools: Iterable[Callable[..., Any]] = (),
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        fields: Mapping[str, Any] | None = None,
        max_steps: int = 20,
        max_cost: float | None = None,
        retries: int = 2,
        parallel: bool = True,
        **recording: Unpack[RecordOptions],
    ) -> None:
        listed = [*map(Tool, tools)]
        if len(named := {tool.name: tool for tool in listed}) < len(listed):
            raise InputError("two tools have the same name", "rename one with @tine.tool(name=...)")
        if max_steps < 1 or retries < 0:
            raise InputError("max_steps is below 1, or retries below 0", "give a larger number")
        asked = Model.named(model, base_url=base_url, api_key=api_key, fields=dict(fields or {}), retries=retries)
        self._setup = Setup(asked, system, named, max_steps, max_cost, parallel)
        self._options = Options(**recording)
        maker = sys._getframe(1)
        self._module, self._maker = maker.f_globals.get("__name__", ""), maker.f_code.co_qualname

    def run(
        self,
        prompt: str,
        *,
        history: Sequence[Message] = (),
        on_text: OnText | None = None,
        images: Iterable[Image] = (),
    ) -> AgentResult:
        """Answer a prompt, calling tools as the model asks. With `on_text`, the model's words are streamed to it.

        `images` go with the prompt. Each is a URL, a path or bytes.
        """
        return self._run(Conversation(self._setup, on_text), prompt, history, images)

    async def arun(
        self,
        prompt: str,
        *,
        history: Sequence[Message] = (),
        on_text: OnText | None = None,
        images: Iterable[Image] = (),
    ) -> AgentResult:
        """Do as `run` does. Async tools and `on_text` run on the caller's event loop, and all else in a thread."""
        loop = asyncio.get_running_loop()

        async def tell(text: str) -> None:
            if on_text and inspect.isawaitable(told := on_text(text)):
                await told

        def on_loop(text: str) -> None:
            asyncio.run_coroutine_threadsafe(tell(text), loop).result()

        conversation = Conversation(self._setup, on_text and on_loop, loop)
        try:
            return await asyncio.wrap_future(in_thread(partial(self._run, conversation, prompt, history, images)))
        finally:
            conversation.cancelled = True

    def bind(self, run: Run) -> Run:
        """Return the run with this agent as its program, so that replays, reruns and resumes launch nothing."""
        if not run.manifest.begins.startswith("agent "):
            raise InputError(f"run {short(run.id)} is not of a tine.Agent alone", "its own replay() launches it")

        def converse_again(session: Session) -> None:
            converse = Conversation(self._setup).converse
            call = EntryCall(converse, (), {})
            call.take_recorded_arguments(Engine.of(session.lane))
            call.returned(converse(*call.arguments, **call.options))

        identity = repr(replace(self._setup, tools={name: tool.schema for name, tool in self._setup.tools.items()}))  # type: ignore[misc]
        return in_process(run, converse_again, enforcement="declared tools", binding=identity)

    def _run(
        self, conversation: Conversation, prompt: str, history: Sequence[Message], images: Iterable[Image]
    ) -> AgentResult:
        arguments: tuple[Any, ...] = prompt, list(history), conversation.on_text is not None
        if urls := [*map(image_url, [images] if isinstance(images, str | bytes | PathLike) else images)]:
            arguments += (urls,)
        if (outer := lanes.in_a_run()) and outer.is_recorded:
            return AgentResult(conversation.converse(*arguments), conversation.messages, None)
        if listener := conversation.on_text:  # What it prints is no part of the run.
            conversation.on_text = partial(_outside_the_run, listener)
        call, name = EntryCall(conversation.converse, arguments, {}), self._global_name()
        try:
            call.begin(self._options, f"agent {name or self._maker}", partial(self._launch, name), is_warm=False)
            with call.to_its_end(), call.inside():
                text = call.returned(conversation.converse(*call.arguments, **call.options))
        except AgentError as error:
            error.run = self._recorded(call)
            raise
        return AgentResult(text, conversation.messages, self._recorded(call))

    def _recorded(self, call: EntryCall) -> Run | None:
        store = call.recording and call.recording.store
        return self.bind(Run(store, store, call.run_id)) if store and call.run_id else None

    def _global_name(self) -> str | None:
        names = vars(sys.modules[self._module]) if self._module in sys.modules and self._maker == "<module>" else {}
        return next((name for name, value in list(names.items()) if value is self), None)

    def _launch(self, name: str | None) -> list[str]:
        """Return Python's arguments for a replay. A global is imported, and any other agent's script is run."""
        if name:
            return loader_arguments(self._module, name)
        return sys.orig_argv[1:] if self._module == "__main__" and loader_arguments("__main__", "") else []


def _outside_the_run(listener: OnText, text: str) -> None:
    if (engine := Engine.current()) is None or engine.is_live:
        with lanes.suppress_capture():
            listener(text)
