"""A real agent's session, from the gateway's capture to one row and a drafter."""

import json
import subprocess
import time

from agents import Desk
from conftest import TRUETOKEN
from scripted_sglang import ScriptedSglang, kimi_call

ROUNDS = 30


class Editor(ScriptedSglang):
    """Its model edits one line in each round, and spaces its JSON as no client does."""

    def __init__(self, model_folder):
        super().__init__(model_folder, self.next_turn)
        self.outputs = []

    def next_turn(self, prompt):
        number = prompt.count("## Return of ")
        if number == ROUNDS:
            return "That was all.</think>Done."
        edit = {"file_path": "notes.txt", "old_string": f"line {number}.", "new_string": f"LINE {number}."}
        arguments = json.dumps(edit, separators=(" , ", " : "))
        return f"Now for line {number}.</think>" + kimi_call("Edit", number, arguments)

    def generate(self, body):
        reply = super().generate(body)
        self.outputs.append(reply["output_ids"])
        return reply


def truetoken(*arguments):
    done = subprocess.run([TRUETOKEN, *arguments, "--json"], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def stored_lines(run, count):
    """Waits for the gateway to have written them."""
    deadline = time.monotonic() + 60
    while (text := (run / "rows" / "0-of-1.jsonl").read_bytes()).count(b"\n") < count:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return text.splitlines()


def test_a_claude_code_session_is_one_row_and_trains_a_drafter(serve, standin, tmp_path):
    run = tmp_path / "run"
    with Editor(standin) as upstream:
        desk = Desk(tmp_path, serve("--upstream", upstream.url, "--model", standin, "--capture", run))
        (desk.work / "notes.txt").write_text("".join(f"line {number}.\n" for number in range(ROUNDS)))
        assert desk.claude_code("Go through the file.") == "Done."

    first, *later = map(len, stored_lines(run, ROUNDS + 1))
    print(f"{first:,} bytes for the first turn, and {sum(later):,} for the {len(later)} others")
    assert max(later[ROUNDS // 2 :]) < 1.5 * max(later[: ROUNDS // 2]) < first
    assert truetoken("inspect", run)["verified"]

    truetoken("export", run, "--out", tmp_path / "train.jsonl")
    [row] = map(json.loads, (tmp_path / "train.jsonl").read_text().splitlines())
    assert row["input_ids"] == upstream.jobs[-1].body["input_ids"] + upstream.outputs[-1]
    trained_ids = [token for token, bit in zip(row["input_ids"], row["loss_mask"], strict=True) if bit]
    assert trained_ids == [token for output in upstream.outputs for token in output]
    print(f"{len(row['input_ids']):,} tokens, {len(trained_ids):,} of them generated")

    options = ["--model", standin, "--out", tmp_path / "drafter", "--epochs", "2", "--batch-tokens", "512"]
    trained = truetoken("drafter", "train", run, *options)
    assert trained["after"]["acceptance_length"] > 1.2
