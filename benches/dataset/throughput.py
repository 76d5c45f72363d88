"""Measures `truetoken generate` on an instant upstream: its CPU time beside a plain script's, or its memory.

Needs a release build, the `openai` and `tiktoken` packages, Kimi's tokenizer and GSM8K's training file.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path

HERE = Path(__file__).parent
Command = list[str | Path]


@contextmanager
def upstream(gsm8k: Path, answers_in_reasoning: int) -> Iterator[str]:
    command: Command = [sys.executable, HERE / "instant_upstream.py", gsm8k, str(answers_in_reasoning)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield server.stdout.readline().strip()
        finally:
            server.kill()


def measure(command: Command) -> tuple[float, float]:
    """The CPU seconds of a command, its start-up included, and its peak memory in MB."""
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"RUST_LOG": "warn"})
    _, status, usage = os.wait4(child.pid, 0)
    if status != 0:
        sys.exit(f"{command[0]} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def write_prompts(gsm8k: Path, path: Path, count: int) -> None:
    questions = [json.loads(line)["question"] for line in gsm8k.read_bytes().splitlines()]
    with path.open("w") as prompts:
        for number, question in enumerate(islice(cycle(questions), count)):
            prompts.write(json.dumps({"prompt": f"{number}. {question}"}) + "\n")


def generate(args: argparse.Namespace, folder: Path, url: str) -> Command:
    files: Command = [folder / "prompts.jsonl", "--out", folder / "run"]
    return [args.truetoken, "generate", *files, "--upstream", url, "--model", args.model]


def read_outputs(path: Path) -> list[list[int]]:
    rows = map(json.loads, path.read_bytes().splitlines())
    return sorted(row["input_ids"][row["loss_mask"].index(1) :] for row in rows)


def compare_speed(args: argparse.Namespace, folder: Path, count: int) -> None:
    with upstream(args.gsm8k, 3) as url:
        ours, _ = measure(generate(args, folder, url))
    with upstream(args.gsm8k, 3) as url:
        files = [folder / "prompts.jsonl", folder / "plain.jsonl", args.model]
        plain, _ = measure([sys.executable, HERE / "plain_script.py", *files, url])
    outputs = read_outputs(folder / "run/rows/0-of-1.jsonl")
    if len(outputs) != count or outputs != read_outputs(folder / "plain.jsonl"):
        sys.exit("the two did not write the same ids")
    print(
        f"{count:,} rows of {sum(map(len, outputs)) / count:.0f} output tokens, in rows per CPU second: "
        f"truetoken {count / ours:,.0f}, the script {count / plain:,.0f}: {plain / ours:.1f} times"
    )


def report_memory(args: argparse.Namespace, folder: Path, count: int) -> None:
    with upstream(args.gsm8k, 1) as url:
        fresh, resumed = (measure(generate(args, folder, url))[1] for _ in range(2))
    print(f"{count:,} rows: {fresh:.0f} MB to generate, {resumed:.0f} MB to resume")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("rows", type=int, nargs="+")
    parser.add_argument("--model", type=Path, required=True, help="a folder with Kimi K2.5's tokenizer")
    parser.add_argument("--gsm8k", type=Path, required=True, help="the source of prompts and answers")
    parser.add_argument("--truetoken", type=Path, default=HERE.parents[1] / "target/release/truetoken")
    args = parser.parse_args()
    for count in args.rows:
        with tempfile.TemporaryDirectory() as folder:
            write_prompts(args.gsm8k, Path(folder, "prompts.jsonl"), count)
            (compare_speed if args.what == "speed" else report_memory)(args, Path(folder), count)


if __name__ == "__main__":
    main()
