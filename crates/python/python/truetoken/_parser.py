"""A model's output to reasoning, content and calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from . import _native
from ._codec import Codec, Json, to_json
from ._errors import InputError


@dataclass(slots=True)
class ToolCall:
    """A whole call. `arguments` is the text of a JSON object, in the model's own bytes if it wrote JSON."""

    id: str
    name: str
    arguments: str


@dataclass(slots=True)
class Repair:
    """Something that was mended, or the reason that a call was withheld."""

    kind: str
    detail: str


@dataclass(slots=True)
class Delta:
    """What a chunk added to the turn. Nothing in it is ever taken back."""

    reasoning: str
    content: str
    tool_calls: list[ToolCall]


@dataclass(slots=True)
class Turn:
    """A whole assistant turn."""

    reasoning: str
    content: str
    tool_calls: list[ToolCall]
    finish_reason: Literal["stop", "length", "tool_calls"]
    repairs: list[Repair]


class Parser:
    """Reads one turn as it is written. The result never depends on how the output was cut into chunks.

    `model` is a `Codec`, or for text alone the name of a family. `tools` are the declarations, or only the
    names, that the model was offered; if the list is empty, a call's markup is text. `thinking` says whether
    the prompt opened the reasoning; if it is left out, a codec's template decides, and otherwise text is
    held until a marker settles it.
    """

    def __init__(
        self, model: Codec | str, *, tools: Sequence[Json | str] | None = None, thinking: bool | None = None
    ) -> None:
        if isinstance(tools, str):
            raise InputError("`tools` must be a list, even of one name")
        declared = [{"function": {"name": tool}} if isinstance(tool, str) else tool for tool in tools or []]
        tools_json = None if tools is None else to_json("tools", declared)
        if isinstance(model, Codec):
            self._native = _native.Parser(model._native, model.family, tools_json, thinking)
        else:
            self._native = _native.Parser(None, model, tools_json, thinking)
        self._turn: Turn | None = None

    def push(self, output: str | Sequence[int]) -> Delta:
        """Reads more text or ids, and gives what is new, less what may yet prove to be markup."""
        if isinstance(output, str):
            return _delta(*self._native.push_text(output))
        return _delta(*self._native.push_ids(output))

    def finish(self, *, cut: bool = False) -> Delta:
        """Ends the turn, and gives what was still held. `cut` says that the token limit ended it."""
        rest, (reasoning, content, calls), repairs = self._native.finish(cut)
        self._turn = Turn(
            reasoning,
            content,
            [ToolCall(*call) for call in calls],
            "length" if cut else "tool_calls" if calls else "stop",
            [Repair(*repair) for repair in repairs],
        )
        return _delta(*rest)

    @property
    def turn(self) -> Turn:
        """The whole turn, once it is finished."""
        if self._turn is None:
            raise InputError("the turn is not finished; call finish() first")
        return self._turn


def parse(
    model: Codec | str,
    output: str | Sequence[int],
    *,
    tools: Sequence[Json | str] | None = None,
    thinking: bool | None = None,
    cut: bool = False,
) -> Turn:
    """Reads a whole turn at once. The arguments are those of `Parser` and its methods."""
    parser = Parser(model, tools=tools, thinking=thinking)
    parser.push(output)
    parser.finish(cut=cut)
    return parser.turn


def _delta(reasoning: str, content: str, calls: list[tuple[str, str, str]]) -> Delta:
    return Delta(reasoning, content, [ToolCall(*call) for call in calls])
