"""Gives speculators the hidden states that `truetoken drafter extract` stored.

speculators shuffles its rows and numbers their states by the new order, and it reads each row from one file.
So this finds each of its rows by its token ids, and links that file, or joins the files of a shared prefix.
Run it where speculators is installed, after `speculators prepare-data`.
"""

import argparse
import hashlib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from datasets import load_from_disk
from safetensors import safe_open
from safetensors.torch import save_file


def read(path: Path, name: str) -> tuple[torch.Tensor, bool]:
    """A row's whole tensor, and whether its own file holds all of it."""
    parts: list[torch.Tensor] = []
    end = sys.maxsize
    while end > 0:
        with safe_open(path, "pt") as file:
            prefix = json.loads(file.metadata()["truetoken"])["prefix"] or {"row": None, "tokens": 0}
            parts.insert(0, file.get_tensor(name)[: max(0, end - prefix["tokens"])])
        end = min(end, prefix["tokens"])
        path = path.with_name(f"hs_{prefix['row']}.safetensors")
    return torch.cat(parts), len(parts) == 1


def digest(ids: Sequence[int]) -> bytes:
    return hashlib.sha256(json.dumps(ids).encode()).digest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the run folder")
    parser.add_argument("data", type=Path, help="the folder that `speculators prepare-data` wrote")
    args = parser.parse_args()

    ours = {}
    for path in (args.run / "hidden_states").glob("hs_*.safetensors"):
        ids, is_whole = read(path, "token_ids")
        ours[digest(ids.tolist())] = (path, is_whole)
    if not ours:
        sys.exit(f"{args.run} has no states; run `truetoken drafter extract` first")

    out = args.data / "hidden_states"
    out.mkdir(exist_ok=True)
    rows = load_from_disk(args.data).with_format(None).select_columns("input_ids")
    missing = 0
    for index, row in enumerate(rows):
        place = out / f"hs_{index}.safetensors"
        place.unlink(missing_ok=True)
        match ours.get(digest(row["input_ids"])):
            case None:
                missing += 1
            case (path, True):
                os.symlink(path.resolve(), place)
            case (path, False):
                save_file({name: read(path, name)[0] for name in ("token_ids", "hidden_states")}, place)
    print(f"{out} has the states of {len(rows) - missing} of {len(rows)} rows")
    if missing:
        sys.exit(
            "Extract the rest, with --max-length equal to speculators' --seq-length, and run this again."
        )


if __name__ == "__main__":
    main()
