"""Conversations to text and ids, and back."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from . import _native
from ._errors import InputError

Json = Mapping[str, Any]


class Codec:
    """One model's chat template and vocabulary. Threads may share it.

    `model` is a folder, or a Hugging Face id whose tokenizer and template are fetched. The family is
    recognised from the template unless it is given.
    """

    def __init__(self, model: str | os.PathLike[str], *, family: str | None = None) -> None:
        self._model = os.fspath(model)
        self._native = _native.Codec(self._model, family)

    def __repr__(self) -> str:
        return f"Codec({self._model!r}, family={self.family!r})"

    def __getstate__(self) -> tuple[str, str]:
        """A worker process opens the files again."""
        return os.path.abspath(self._model) if os.path.isdir(self._model) else self._model, self.family

    def __setstate__(self, state: tuple[str, str]) -> None:
        self._model, self._native = state[0], _native.Codec(*state)

    @property
    def family(self) -> str:
        """The markup that the model writes, such as `kimi-k2`."""
        return self._native.family

    @property
    def end_ids(self) -> list[int]:
        """Every id that ends a turn."""
        return self._native.end_ids

    def render(self, messages: Sequence[Json], tools: Sequence[Json] | None = None, **variables: Any) -> str:
        """The prompt, as the model's own code writes it.

        `variables` go to the template, such as `thinking=False` or `add_generation_prompt=False`.
        """
        return self._native.render(*_conversation(messages, tools, variables))

    def render_ids(
        self, messages: Sequence[Json], tools: Sequence[Json] | None = None, **variables: Any
    ) -> list[int]:
        """The prompt's ids, guarded: a marker that is spelled in a message stays text, and forges no turn.

        The model's own tokenizer has no guard. Its ids are `encode(render(...))`. Kimi K3's has, and
        gives these.
        """
        return self._native.render_guarded(*_conversation(messages, tools, variables))

    def encode(self, text: str, *, markers: bool = True) -> list[int]:
        """The ids of `text`, with none added. A marker's spelling is that marker, if `markers` is true."""
        return self._native.encode(text, markers)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, markers included. Broken UTF-8 becomes U+FFFD."""
        return self._native.decode(ids)

    def rebuild(
        self, message: Json, *, thinking: bool | None = None, cut: bool = False, earlier_calls: int = 0
    ) -> list[int]:
        """The ids of the output behind an API's assistant message.

        `thinking` is the request's switch. `cut` says that the token limit ended the turn, so that it has no
        end token. Kimi numbers its calls on from the conversation's `earlier_calls`.
        """
        if not 0 <= earlier_calls < 2**32:
            raise InputError("`earlier_calls` must be a number of calls")
        return self._native.rebuild(to_json("message", message), thinking, cut, earlier_calls)


def to_json(name: str, value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"`{name}` must hold only what JSON can: {error}") from None


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return list(value)
    raise TypeError(f"it has a value of type {type(value).__name__}")


def _conversation(
    messages: Sequence[Json], tools: Sequence[Json] | None, variables: Json
) -> tuple[str, str, str]:
    return to_json("messages", messages), to_json("tools", tools or []), to_json("variables", variables)
