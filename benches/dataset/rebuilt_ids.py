"""Measures how often ids rebuilt from a chat reply are the ones that vLLM sampled, and why not.

Each reply carries both the parsed message and the sampled ids, so the two are of the very same sample.
PROMPTS is JSON Lines with a `prompt` or `question`, and perhaps `tools`.
"""

import argparse
import json
import subprocess
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

Json = dict[str, Any]


def sample(args: argparse.Namespace, record: Json) -> Json:
    body = {
        "messages": [{"role": "user", "content": record.get("prompt") or record["question"]}],
        "max_tokens": args.max_tokens,
        "temperature": args.temperature,
        "return_token_ids": True,
    }
    if "tools" in record:
        body["tools"] = record["tools"]
    headers = {"content-type": "application/json"}
    request = urllib.request.Request(f"{args.url}/v1/chat/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as response:
        choice: Json = json.load(response)["choices"][0]
    return choice


def codec(args: argparse.Namespace, verb: str, lines: list[Json], field: str) -> list[Any]:
    command = [args.truetoken, "codec", verb, "--model", args.model]
    text = "".join(json.dumps(line) + "\n" for line in lines)
    output = subprocess.run(command, input=text.encode(), stdout=subprocess.PIPE, check=True).stdout
    return [json.loads(line)[field] for line in output.splitlines()]


def cause(written: str, rebuilt: str) -> str:
    if written == rebuilt:
        return "broken UTF-8" if "\ufffd" in written else "another split of the same text"
    if "".join(written.split()) == "".join(rebuilt.split()):
        return "the server changed whitespace"
    return "the server dropped or changed text"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="vLLM's address")
    parser.add_argument("prompts", type=Path, metavar="PROMPTS")
    parser.add_argument("--model", required=True, help="the folder of the model's tokenizer and template")
    parser.add_argument("--temperature", type=float, required=True)
    parser.add_argument("--limit", type=int, default=200)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--show", action="store_true", help="print the texts of each turn that differs")
    parser.add_argument("--truetoken", default=Path(__file__).parents[2] / "target/release/truetoken")
    args = parser.parse_args()

    records = [json.loads(line) for line in args.prompts.read_bytes().splitlines()[: args.limit]]
    with ThreadPoolExecutor(64) as pool:
        turns = list(pool.map(lambda record: sample(args, record), records))
    sampled, rebuilt = [turn["token_ids"] for turn in turns], codec(args, "rebuild", turns, "ids")
    texts = [codec(args, "decode", [{"ids": ids} for ids in side], "text") for side in (sampled, rebuilt)]

    causes: Counter[str] = Counter()
    tokens_kept = noticed = 0
    for theirs, ours, written, text in zip(sampled, rebuilt, *texts, strict=True):
        tokens_kept += sum(
            run.size for run in SequenceMatcher(None, theirs, ours, False).get_matching_blocks()
        )
        if theirs != ours:
            causes[cause(written, text)] += 1
            noticed += len(theirs) != len(ours)
            if args.show:
                print(f"{cause(written, text)}\n  sampled {written!r}\n  rebuilt {text!r}")
    tokens = sum(map(len, sampled))
    print(f"{len(turns) - causes.total()} of {len(turns)} are identical")
    print(f"{tokens_kept / tokens:.2%} of {tokens:,} sampled tokens are kept")
    print(f"the count differs in {noticed} of the {causes.total()} others: {dict(causes)}")


if __name__ == "__main__":
    main()
