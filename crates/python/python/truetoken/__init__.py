"""Token-exact prompts and well-formed turns for open reasoning models."""

from . import _native
from ._codec import Codec
from ._errors import Error, InputError, ModelError
from ._parser import Delta, Parser, Repair, ToolCall, Turn, parse

__all__ = [
    "Codec",
    "Delta",
    "Error",
    "InputError",
    "ModelError",
    "Parser",
    "Repair",
    "ToolCall",
    "Turn",
    "parse",
]
__version__: str = _native.VERSION
