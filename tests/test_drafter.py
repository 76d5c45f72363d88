"""The whole loop on the stand-in model: rows, states, a drafter, and its acceptance on other prompts."""

import json
import random
import shlex
import shutil
import signal
import subprocess
import time

import pytest
from conftest import TRUETOKEN
from turns import ask, user

CITIES = ["Paris", "Lagos", "Lima", "Oslo", "Tokyo", "Cairo", "Berlin", "Sydney", "Toronto", "北京"]
WORDS = ["red", "quiet", "river", "parser", "token", "garden", "stone", "winter", "notes", "signal"]
ENDINGS = ["rs", "py", "md", "txt", "toml"]
TOOLS = {
    "glob": ["pattern"],
    "read_file": ["path"],
    "write_file": ["path", "content"],
    "get_weather": ["city"],
    "web-search": ["query"],
    "add": ["a", "b"],
}


def declare(name):
    kind = "integer" if name == "add" else "string"
    properties = {argument: {"type": kind} for argument in TOOLS[name]}
    parameters = {"type": "object", "properties": properties, "required": TOOLS[name]}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def prompts(count):
    """Distinct requests that the stand-in understands, each with its tool and one other."""
    pick, found = random.Random(0), {}
    while len(found) < count:
        words, path = " ".join(pick.sample(WORDS, 2)), f"{pick.choice(WORDS)}.{pick.choice(ENDINGS)}"
        tool, text = pick.choice(
            [
                ("glob", f"List all .{pick.choice(ENDINGS)} files"),
                ("read_file", f"Read the file src/{path}"),
                ("write_file", f'Write "{words}" to {path}'),
                ("get_weather", "What is the weather in {} and {}?".format(*pick.sample(CITIES, 2))),
                ("web-search", f'Search the web for "{words}"'),
                ("add", f"Add {pick.randrange(100)} and {pick.randrange(100)}"),
                ("glob", f'Say "{words}"'),
            ]
        )
        tools = [declare(name) for name in sorted({tool, pick.choice(list(TOOLS))})]
        found[text] = {"messages": [{"role": "user", "content": text}], "tools": tools}
    return [json.dumps(prompt) + "\n" for prompt in found.values()]


@pytest.fixture(scope="module")
def truetoken(standin):
    def run(*args):
        command = [TRUETOKEN, *args, "--model", standin, "--json"]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    return run


@pytest.fixture(scope="module")
def work(truetoken, tmp_path_factory):
    """A folder with a run of 200 rows, and 30 other prompts."""
    folder, lines = tmp_path_factory.mktemp("drafter"), prompts(230)
    (folder / "train.jsonl").write_text("".join(lines[:200]))
    (folder / "test.jsonl").write_text("".join(lines[200:]))
    # The limit only shortens the few answers that run away.
    run = truetoken("generate", folder / "train.jsonl", "--out", folder / "run", "--max-tokens", "128")
    assert run["rows"] == 200
    return folder


@pytest.fixture(scope="module")
def trained(truetoken, work):
    return truetoken("drafter", "train", work / "run", "--out", work / "drafter")


@pytest.fixture(scope="module")
def gateways(serve, standin, work, trained):
    plain = serve("--model", standin, "--no-speculation")
    return plain, serve("--model", standin, "--drafter", work / "drafter")


def test_200_rows_and_default_settings_give_a_drafter_that_is_accepted(truetoken, work, trained):
    assert truetoken("drafter", "extract", work / "run")["new_rows"] == 0
    measured = truetoken("drafter", "eval", work / "drafter", work / "test.jsonl")
    print("acceptance length:", measured["acceptance_length"], "in validation:", trained["after"])
    print("tool calls:", measured["segments"]["tool_calls"])
    assert measured["acceptance_length"] >= 2.5
    assert measured["segments"]["tool_calls"]["acceptance_rate"] > 0.5
    assert measured["missing_markers"] == []


def test_a_replay_predicts_what_the_engine_then_measures(truetoken, work, trained):
    held_out = work / "held-out"
    truetoken("generate", work / "test.jsonl", "--out", held_out, "--max-tokens", "128", "--temperature", "0")
    truetoken("drafter", "extract", held_out)
    replay = truetoken("drafter", "replay", held_out, "--drafter", work / "drafter")
    chains = next(method["chains"] for method in replay["replayed"] if method["method"] == "drafter")
    replayed = next(chain for chain in chains if chain["draft_tokens"] == 3)
    measured = truetoken("drafter", "eval", work / "drafter", held_out, "--timed", "0")
    assert replayed["tokens_per_pass"] == pytest.approx(measured["tokens_per_pass"], rel=0.05)
    assert set(replayed["segments"]) == {"reasoning", "content", "tool_calls"}


def test_a_killed_extraction_keeps_what_it_committed(truetoken, standin, work, trained):
    run = shutil.copytree(work / "run", work / "killed", ignore=shutil.ignore_patterns("hidden_states"))

    def states(folder):
        return {path.name: path.read_bytes() for path in folder.glob("hidden_states/*.safetensors")}

    with subprocess.Popen([TRUETOKEN, "drafter", "extract", run, "--model", standin]) as extraction:
        while extraction.poll() is None and len(states(run)) < 20:
            time.sleep(0.005)
        extraction.kill()
    committed, whole = states(run), states(work / "run")
    assert 20 <= len(committed) < len(whole)
    assert truetoken("drafter", "extract", run)["new_rows"] <= len(whole) - len(committed)
    assert committed.items() <= states(run).items()
    truetoken("drafter", "train", run, "--out", work / "after-kill", "--epochs", "1")


def test_a_signal_saves_and_the_same_command_finishes_with_launch_lines(standin, work):
    out = work / "Ann's drafter"
    command = [TRUETOKEN, "drafter", "train", work / "run", "--model", standin, "--out", out]
    command += ["--max-disk", "6MB", "--batch-tokens", "64", "--epochs", "4"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as training:
        next(line for line in training.stderr if "acceptance length" in line)
        training.send_signal(signal.SIGTERM)
        assert "interrupted, and saved at step" in training.stderr.read()
    assert training.returncode == 1

    resumed = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "resuming after step" in resumed.stderr
    lines = [shlex.split(line) for line in resumed.stdout.splitlines() if "--speculative" in line]
    assert json.loads(lines[0][-1])["model"] == str(out) and str(out) in lines[1]


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"temperature": 1.5, "seed": 7}, {"temperature": 0, "max_tokens": 19}],
)
def test_the_gateway_gives_the_same_turns_with_a_drafter(gateways, options):
    def turn(gateway, prompt):
        reply = ask(gateway, stream=True, **{"max_tokens": 128, **prompt, **options})
        message = reply.choices[0].message
        calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
        return message.reasoning_content, message.content, calls, reply.usage.completion_tokens

    plain, drafting = gateways
    stopped = {"messages": [user("Count to 20")], "stop": ["7"]}
    for prompt in [*map(json.loads, prompts(6)), stopped]:
        assert turn(drafting, prompt) == turn(plain, prompt)
