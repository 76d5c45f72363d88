"""Gives speculators the hidden states that `truetoken drafter extract` stored.

speculators shuffles its rows and numbers their states by the new order, and it reads each row from one file.
So this finds each of its rows by its token ids, and links the row's file, or joins its files into a new one.
Run it where speculators is installed, after `speculators prepare-data`.
"""

import argparse
import json
import os
import sys
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from datasets import load_from_disk
from safetensors import safe_open
from safetensors.torch import save_file
from xxhash import xxh3_64_intdigest


@dataclass(order=True)
class StatesFile:
    ids: list[int]
    path: Path


@dataclass
class Span:
    """The tokens of a file from `start` to `end`, counted within the file."""

    file: StatesFile
    start: int
    end: int


# The files by the hash of the tokens before their own, and then in the order of their ids.
Index = dict[int, list[StatesFile]]


def extend_hash(prefix_hash: int, ids: Iterable[int]) -> int:
    for token in ids:
        prefix_hash = xxh3_64_intdigest(token.to_bytes(4, "little"), prefix_hash)
    return prefix_hash


def read_files(run: Path) -> Iterator[tuple[int, StatesFile]]:
    """Each of a run's files, after the hash of its prefix."""
    # Format 1 numbers its files by row, and names a prefix by an earlier one.
    rows: dict[str, list[int]] = {}
    paths = (run / "hidden_states").glob("hs_*.safetensors")
    for path in sorted(paths, key=lambda path: (len(path.name), path.name)):
        with safe_open(path, "pt") as file:
            label = json.loads(file.metadata()["truetoken"])
            ids = file.get_tensor("token_ids").tolist()
        if label["format_version"] > 1:
            yield label["prefix_hash"], StatesFile(ids, path)
            continue
        prefix = label["prefix"]
        if prefix is None or f"hs_{prefix['row']}" in rows:
            before = rows[f"hs_{prefix['row']}"][: prefix["tokens"]] if prefix else []
            rows[path.stem] = before + ids
            yield extend_hash(0, before), StatesFile(ids, path)


def common_length(a: list[int], b: list[int]) -> int:
    differences = (place for place, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))


def find_spans(index: Index, ids: list[int]) -> list[Span]:
    """The parts of files that hold the states of `ids`, up to the first token that none has."""
    spans: list[Span] = []
    covered = 0
    prefix_hash = 0
    for start, token in enumerate(ids):
        if start > covered:
            break
        if files := index.get(prefix_hash):
            rest = ids[start:]
            place = bisect_left(files, rest, key=lambda file: file.ids)
            matches = [(common_length(file.ids, rest), file) for file in files[max(0, place - 1) : place + 1]]
            length, file = max(matches)
            if start + length > covered:
                spans.append(Span(file, covered - start, length))
                covered = start + length
        prefix_hash = extend_hash(prefix_hash, [token])
    return spans


def join(spans: list[Span], length: int) -> torch.Tensor:
    parts = []
    for span in spans:
        with safe_open(span.file.path, "pt") as file:
            parts.append(file.get_tensor("hidden_states")[span.start : span.end])
    # A row that fills the model's context has no states for its last token, which predicts nothing.
    if sum(map(len, parts)) < length:
        parts.append(parts[-1][-1:])
    return torch.cat(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", metavar="run", help="the run folders")
    parser.add_argument("data", type=Path, help="the folder that `speculators prepare-data` wrote")
    args = parser.parse_args()

    index: Index = defaultdict(list)
    for run in args.runs:
        for prefix_hash, file in read_files(run):
            index[prefix_hash].append(file)
    if not index:
        sys.exit("There are no states; run `truetoken drafter extract` first")
    for files in index.values():
        files.sort()

    out = args.data / "hidden_states"
    out.mkdir(exist_ok=True)
    rows = load_from_disk(args.data).with_format(None).select_columns("input_ids")
    missing = 0
    for number, row in enumerate(rows):
        ids = row["input_ids"]
        place = out / f"hs_{number}.safetensors"
        place.unlink(missing_ok=True)
        spans = find_spans(index, ids)
        if sum(span.end - span.start for span in spans) < len(ids) - 1:
            missing += 1
        elif spans[0].file.ids == ids:
            os.symlink(spans[0].file.path.resolve(), place)
        else:
            save_file({"token_ids": torch.tensor(ids), "hidden_states": join(spans, len(ids))}, place)
    print(f"{out} has the states of {len(rows) - missing} of {len(rows)} rows")
    if missing:
        sys.exit("Extract the rest, with the filters of the export, and run this again.")


if __name__ == "__main__":
    main()
