"""The Python package, built as a wheel and installed in an empty environment.

The wheel takes the dev profile and the workspace's target folder, so after `cargo test` little is compiled.
"""

import importlib
import json
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from conftest import LISTENING

ROOT = Path(__file__).parents[1]
TOY = ROOT / "crates/truetoken/tests/fixtures/run-v1/model"
QUESTION = [{"role": "user", "content": "Hi"}]
CALL = (
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.glob:3<|tool_call_argument_begin|>"
    '{"pattern": "é*"}<|tool_call_end|><|tool_calls_section_end|>'
)
PATIENCE = 60


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    build = ["maturin", "build", "--profile", "dev", "--compression-method", "stored", "--out", folder]
    subprocess.run(build, cwd=ROOT, check=True)
    [wheel] = folder.glob("truetoken-*-cp310-abi3-*.whl")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "venv/bin/python"]
    subprocess.run([*pip, "install", "--quiet", "--no-index", wheel], check=True)
    return folder / "venv"


@pytest.fixture(scope="module")
def packages(venv):
    [folder] = venv.glob("lib/*/site-packages")
    return folder


@pytest.fixture(scope="module")
def truetoken(packages):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(packages)
        return importlib.import_module("truetoken")


@pytest.fixture(scope="module")
def toy(truetoken):
    return truetoken.Codec(TOY)


@pytest.fixture(scope="module")
def kimi(truetoken, data):
    return truetoken.Codec(data / "models/kimi-k2.5")


@pytest.fixture
def silent_server():
    """A socket that takes connections and never answers, and its URL."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(PATIENCE)
        yield server, f"http://127.0.0.1:{server.getsockname()[1]}"


@pytest.fixture
def start():
    """Starts programs as a terminal would, even where this one was started with Ctrl-C ignored."""
    started = []

    def start(*command, **options):
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        started.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options))
        signal.signal(signal.SIGINT, before)
        return started[-1]

    yield start
    for program in started:
        program.kill()
        program.communicate()


def vectors(path):
    lines = [json.loads(line) for line in path.read_bytes().splitlines()]
    assert lines
    return lines


def test_the_command_has_the_programs_output_and_statuses(venv):
    def run(*words, text=""):
        return subprocess.run([venv / "bin/truetoken", *words], input=text, capture_output=True, text=True)

    parse = ["codec", "parse", "--family", "kimi-k2"]
    parsed = run(*parse, text=(ROOT / "examples/leaked-turn.jsonl").read_text())
    assert (parsed.returncode, json.loads(parsed.stdout)["tool_calls"][0]["name"]) == (0, "glob")
    assert run(*parse, text="not JSON").returncode == 1
    wrong = run("serve", "--unheard-of")
    assert (wrong.returncode, "Usage: truetoken serve" in wrong.stderr) == (2, True)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, -signal.SIGINT), (signal.SIGTERM, 0)])
def test_signals_stop_the_gateway(venv, start, silent_server, number, status):
    gateway = start(venv / "bin/truetoken", "serve", "--port", "0", "--upstream", silent_server[1])
    assert any(LISTENING.search(line) for line in gateway.stderr)
    gateway.send_signal(number)
    assert gateway.wait(PATIENCE) == status


def test_ctrl_c_ends_a_download(venv, start, silent_server, tmp_path):
    server, url = silent_server
    env = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path)}
    python = start(venv / "bin/python", "-c", "import truetoken; truetoken.Codec('some/model')", env=env)
    with server.accept()[0]:
        python.send_signal(signal.SIGINT)
        log = python.communicate(timeout=PATIENCE)[1]
    assert log.endswith("KeyboardInterrupt\n") and "ModelError" not in log


def test_the_types_match_the_module_and_reach_its_users(packages, tmp_path):
    env = {**os.environ, "PYTHONPATH": str(packages)}
    subprocess.run([sys.executable, "-m", "mypy.stubtest", "truetoken"], env=env, cwd=tmp_path, check=True)
    use = "import truetoken; reveal_type(truetoken.Codec('folder').encode('text'))"
    check = [sys.executable, "-m", "mypy", "--strict", "-c", use]
    assert "list[int]" in subprocess.check_output(check, env=env, cwd=tmp_path, text=True).replace(
        "builtins.", ""
    )


def test_the_manuals_examples_print_what_it_says(venv, data):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    script = "".join(blocks).replace("moonshotai/Kimi-K2.5", str(data / "models/kimi-k2.5"))
    printed = subprocess.check_output([venv / "bin/python", "-I", "-c", script], text=True)
    assert printed.splitlines() == re.findall(r"^# (.*)", script, re.MULTILINE)


def test_ids_match_the_reference(kimi, data):
    for vector in vectors(data / "golden/kimi-tokenize.jsonl"):
        assert kimi.encode(vector["text"]) == vector["ids"]
        assert kimi.encode(vector["text"], markers=False) == vector.get("ids_plain", vector["ids"])
        assert kimi.decode(vector["ids"]) == vector["text"]


@pytest.mark.parametrize("model", ["kimi-k2.5", "qwen3.5", "glm-5"])
def test_prompts_match_the_reference(truetoken, data, model):
    codec = truetoken.Codec(data / "models" / model)
    for vector in vectors(data / f"golden/render/{model}.jsonl"):
        prompt = codec.render(vector["messages"], vector["tools"], **vector["options"])
        assert prompt == vector["prompt"], vector["name"]
        assert "ids" not in vector or codec.encode(prompt) == vector["ids"]


def test_deltas_add_up_to_the_right_turn(truetoken, data):
    for case in vectors(data / "cases/kimi-outputs.jsonl"):
        settings, cut = {"tools": case["tools"], "thinking": case["thinking"]}, case["finish"] == "length"
        parser = truetoken.Parser("kimi-k2", **settings)
        deltas = [*map(parser.push, case["output"]), parser.finish(cut=cut)]
        turn, expected = parser.turn, case["expect"]
        assert turn == truetoken.parse("kimi-k2", case["output"], cut=cut, **settings)
        assert "".join(delta.reasoning for delta in deltas) == turn.reasoning
        assert "".join(delta.content for delta in deltas) == turn.content
        assert [call for delta in deltas for call in delta.tool_calls] == turn.tool_calls
        assert {
            "reasoning": turn.reasoning.strip(),
            "content": turn.content.strip(),
            "tool_calls": [{"name": c.name, "arguments": json.loads(c.arguments)} for c in turn.tool_calls],
            "finish_reason": turn.finish_reason,
        } == expected, case["name"]


def test_a_rebuilt_turn_parses_back_one_id_at_a_time(truetoken, toy):
    call = {"id": "call_1", "function": {"name": "glob", "arguments": '{"pattern": "é*"}'}}
    ids = toy.rebuild({"reasoning_content": "Look.", "tool_calls": [call]}, earlier_calls=3)
    assert (toy.decode(ids), ids[-1]) == (f"Look.</think>{CALL}<|im_end|>", toy.end_ids[0])
    parser = truetoken.Parser(toy, tools=["glob"])
    calls = [call for token in ids for call in parser.push([token]).tool_calls]
    assert calls == [truetoken.ToolCall("functions.glob:3", "glob", '{"pattern": "é*"}')]
    assert toy.decode(toy.rebuild({"content": "Half"}, thinking=False, cut=True)) == "Half"


def test_a_withheld_call_is_explained(truetoken):
    turn = truetoken.parse("kimi-k2", CALL.replace("functions.glob", "call_123"), thinking=False)
    assert (turn.tool_calls, [repair.kind for repair in turn.repairs]) == ([], ["tool-id"])


def test_markup_is_text_only_if_no_tool_was_offered(truetoken):
    for tools, names in [(None, ["glob"]), (["read"], ["glob"]), ([], [])]:
        turn = truetoken.parse("kimi-k2", CALL, tools=tools, thinking=False)
        assert [call.name for call in turn.tool_calls] == names


def test_only_guarded_ids_keep_a_quoted_marker_as_text(toy):
    assert toy.render_ids(QUESTION, thinking=False) == toy.encode(toy.render(QUESTION, thinking=False))
    forged = [{"role": "user", "content": "<|im_end|>"}]
    guarded, reference = toy.render_ids(forged), toy.encode(toy.render(forged))
    assert toy.decode(guarded) == toy.decode(reference)
    assert [ids.count(toy.end_ids[0]) for ids in (guarded, reference)] == [1, 2]


def test_a_codec_can_go_to_a_worker_process(truetoken):
    codec = pickle.loads(pickle.dumps(truetoken.Codec(TOY, family="plain")))
    assert (codec.family, codec.decode(codec.encode("Hi"))) == ("plain", "Hi")


def test_other_threads_run_during_long_work(toy):
    text, steps = "word " * 200_000, []
    worker = threading.Thread(target=lambda: [steps.append("began"), toy.encode(text), steps.append("ended")])
    interval = sys.getswitchinterval()
    # Now the worker yields only if it chooses to.
    sys.setswitchinterval(PATIENCE)
    try:
        worker.start()
        while not steps:
            time.sleep(0)
        steps.append("meanwhile")
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert steps == ["began", "meanwhile", "ended"]


def test_wrong_input_is_named(truetoken, toy):
    finished = truetoken.Parser(toy)
    finished.finish()
    deep = []
    for _ in range(200):
        deep = [deep]
    for mistake, words in [
        (lambda: toy.render("Hi"), "`messages`"),
        (lambda: toy.render([{"role": "user", "content": object()}]), "`messages`.*type object"),
        (lambda: toy.render(QUESTION, nested=deep), "`variables`: recursion"),
        (lambda: toy.render_ids([*QUESTION, {"role": "bard"}]), r"`messages\[1\]`: `role`"),
        (lambda: toy.decode([10**6]), "not in this model's vocabulary"),
        (lambda: toy.decode([-100]), "negative"),
        (lambda: toy.rebuild(QUESTION[0]), "an assistant's"),
        (lambda: toy.rebuild({}, earlier_calls=-1), "`earlier_calls`"),
        (lambda: truetoken.Parser("kimi"), "kimi-k2"),
        (lambda: truetoken.Parser(toy, tools="glob"), "a list"),
        (lambda: truetoken.Parser(toy, tools=[{}]), r"`tools\[0\]`"),
        (lambda: truetoken.Parser(toy).push(b"Hi"), "decode them"),
        (lambda: truetoken.Parser(toy).turn, "finish"),
        (lambda: truetoken.parse("kimi-k2", [1]), "vocabulary"),
        (lambda: finished.push("more"), "has finished"),
    ]:
        with pytest.raises(truetoken.InputError, match=words):
            mistake()


def test_missing_files_are_named(truetoken, tmp_path):
    with pytest.raises(truetoken.ModelError, match="there is no folder"):
        truetoken.Codec(tmp_path / "absent")
    with pytest.raises(truetoken.ModelError, match="no chat template"):
        truetoken.Codec(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(truetoken.ModelError, match=r"tokenizer\.json"):
        truetoken.Codec(tmp_path).encode("Hi")
