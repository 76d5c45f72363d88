"""Encodes texts or renders conversations with tiktoken and jinja2, and prints their ids and nanoseconds."""

import base64
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tiktoken
from jinja2.sandbox import ImmutableSandboxedEnvironment

# Moonshot's tokenizer encodes a long text in slices of this many characters.
SLICE = 400_000


def load_encoding(model: Path, pattern: str) -> tiktoken.Encoding:
    lines = (line.split() for line in (model / "tiktoken.model").read_text().splitlines())
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    named = json.loads((model / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    markers = {token["content"]: int(number) for number, token in named.items()}
    return tiktoken.Encoding("kimi", pat_str=pattern, mergeable_ranks=ranks, special_tokens=markers)


def renderer(model: Path, encoding: tiktoken.Encoding) -> Callable[[Any], list[int]]:
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    template = jinja.from_string((model / "chat_template.jinja").read_text())

    def render(variables: Any) -> list[int]:
        text = template.render(variables, add_generation_prompt=True)
        ids: list[int] = []
        for start in range(0, len(text), SLICE):
            ids += encoding.encode(text[start : start + SLICE], allowed_special="all")
        return ids

    return render


def main() -> None:
    verb, pattern, model, inputs = sys.argv[1:]
    encoding = load_encoding(Path(model), pattern)
    work: Callable[[Any], list[int]] = encoding.encode_ordinary
    if verb == "render":
        work = renderer(Path(model), encoding)
    results = []
    for given in json.loads(Path(inputs).read_text()):
        start = time.perf_counter_ns()
        ids = work(given)
        results.append((ids, time.perf_counter_ns() - start))
    json.dump(results, sys.stdout)


if __name__ == "__main__":
    main()
