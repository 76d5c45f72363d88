"""A session is one token stream: with real agents, across a real server's crash, and for a team."""

import json
import os
import subprocess
import time
from contextlib import contextmanager
from itertools import pairwise

import anthropic
import openai
import pytest
from agents import Desk
from metrics import counts, total
from scripted_sglang import ScriptedSglang, kimi_call
from sglang_server import MODEL, free_port
from standin_tasks import LIST_FILES, TOOLS
from turns import ask, user

ROUNDS = 20
CRASHES = int(os.environ.get("CRASHES", "3"))


class OddWriter(ScriptedSglang):
    """Its model writes JSON as no client does, and each word letter by letter."""

    def __init__(self, model_folder, name, arguments):
        super().__init__(model_folder, self.next_turn)
        self.name = name
        self.arguments = arguments
        self.streams = []

    def next_turn(self, prompt):
        number = prompt.count("## Return of ")
        if number == ROUNDS:
            return "That was all.</think>Done."
        arguments = json.dumps(self.arguments(number), indent=3, separators=(" ,", " :  "))
        return f"Now for number {number}.</think>" + kimi_call(self.name, number, arguments)

    def generate(self, body):
        reply = super().generate(body)
        ids = [part for whole in reply["output_ids"] for part in self.spelled_out(whole)]
        reply["output_ids"] = ids
        reply["meta_info"]["completion_tokens"] = len(ids)
        self.streams.append(body["input_ids"] + ids)
        return reply

    def spelled_out(self, token):
        text = self.tokenizer.decode([token], skip_special_tokens=False)
        if not text.strip().isalpha():
            return [token]
        return [self.tokenizer.encode(letter, add_special_tokens=False).ids[0] for letter in text]


def edit_a_line(number):
    return {"file_path": "café.txt", "old_string": f"line {number}.", "new_string": f"LINE {number}."}


@pytest.mark.parametrize(
    ("agent", "tool", "arguments"),
    [
        (Desk.claude_code, "Edit", edit_a_line),
        (Desk.codex, "exec_command", lambda number: {"cmd": f"echo café {number}"}),
        (Desk.opencode, "read", lambda number: {"filePath": "café.txt", "offset": number + 1.0}),
    ],
    ids=["claude-code", "codex", "opencode"],
)
def test_each_of_an_agents_prompts_begins_with_the_last_ones_ids(
    serve, standin, tmp_path, agent, tool, arguments
):
    with OddWriter(standin, tool, arguments) as upstream:
        desk = Desk(tmp_path, serve("--upstream", upstream.url, "--model", standin))
        (desk.work / "café.txt").write_text("".join(f"line {number}.\n" for number in range(ROUNDS)))
        assert agent(desk, "Go through the file.") == "Done."
    assert len(upstream.streams) == ROUNDS + 1
    for number, (earlier, later) in enumerate(pairwise(upstream.streams)):
        assert later[: len(earlier)] == earlier, f"round {number}"
    assert counts(desk.gateway, "continuations") == {'{stream="extended"}': ROUNDS}


def recomputed_tokens(sdk, rounds):
    """The tokens that a server had seen before and computed again, for a client that writes compact JSON."""
    messages = [LIST_FILES]
    seen = 0
    again = 0
    for _ in range(rounds):
        options = {"tools": TOOLS, "tool_choice": "required", "temperature": 0, "max_tokens": 200}
        reply = ask(sdk, messages, stream=False, model=MODEL, **options)
        details = reply.usage.prompt_tokens_details
        # The last token of an output is never computed.
        again += max(0, seen - 1 - (details.cached_tokens if details else 0))
        seen = reply.usage.total_tokens
        turn = reply.choices[0].message.model_dump(
            include={"role", "reasoning_content", "content", "tool_calls"}
        )
        messages.append(turn)
        for call in turn["tool_calls"]:
            arguments = json.loads(call["function"]["arguments"])
            call["function"]["arguments"] = json.dumps(arguments, separators=(",", ":"))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": "a.rs"})
        messages.append(LIST_FILES)
    return again


def test_sglang_computes_no_token_of_a_session_twice(serve, sglang):
    rounds = int(os.environ.get("SESSION_ROUNDS", "4"))
    assert recomputed_tokens(serve("--upstream", sglang.url, "--mode", "tokens"), rounds) == 0


@contextmanager
def killable(command):
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        yield server
    finally:
        server.kill()
        server.wait()


def test_a_turn_outlives_its_server(serve, standin, llama_command):
    port = free_port()
    command = [*llama_command, "--port", str(port)]
    gateway = serve("--upstream", f"http://127.0.0.1:{port}", "--model", standin, "--mode", "tokens")
    patient = gateway.with_options(max_retries=10)
    request = {"model": "any", "messages": [user("Count to 40")], "temperature": 0, "max_tokens": 300}

    def text_of(chunk):
        delta = chunk.choices[0].delta
        return (getattr(delta, "reasoning_content", None) or "") + (delta.content or "")

    with killable(command):
        uninterrupted = [text_of(chunk) for chunk in patient.chat.completions.create(**request, stream=True)]

    for crash in range(CRASHES):
        with killable(command):
            chunks = patient.chat.completions.create(**request, stream=True)
            before = [text_of(next(chunks)) for _ in range(2 + crash)]
        with killable(command):
            after = [text_of(chunk) for chunk in chunks]
        assert "".join(before + after) == "".join(uninterrupted)
    print(f"{total(gateway, 'resumes')} of {CRASHES} crashes came before the end of the turn")
    assert total(gateway, "resumes") > 0


def test_two_models_and_three_keys_with_the_official_sdks(serve, standin, llama_cpp, tmp_path):
    config = tmp_path / "models.toml"
    keys = tmp_path / "keys.toml"
    keys.write_text('chat = "sk-1"\nmessages = "sk-2"\nresponses = "sk-3"\n')
    with ScriptedSglang(standin, lambda _: "Easy.</think>I am scripted.") as scripted:
        config.write_text(
            f'[models.real]\nupstream = "{llama_cpp}"\nmodel = "{standin}"\ntemperature = 0\n'
            f'[models.scripted]\nupstream = "{scripted.url}"\nmodel = "{standin}"\naliases = ["claude-*"]\n'
        )
        gateway = serve("--config", config, "--keys", keys)
        chat = gateway.with_options(api_key="sk-1")
        messages = anthropic.Anthropic(base_url=str(gateway.base_url.join("/")), api_key="sk-2")
        responses = gateway.with_options(api_key="sk-3")

        assert [model.id for model in chat.models.list()] == ["real", "scripted"]
        reply = ask(chat, [user('Say "hello"')], stream=True, model="real")
        assert reply.choices[0].message.content == "hello"
        reply = messages.messages.create(model="claude-haiku-4-5", max_tokens=99, messages=[user("Who?")])
        assert reply.content[-1].text == "I am scripted."
        assert responses.responses.create(model="scripted", input="Who?").output_text == "I am scripted."

    assert counts(gateway, "key_requests") == {
        '{key="chat"}': 2,
        '{key="messages"}': 1,
        '{key="responses"}': 1,
    }
    keys.write_text('messages = "sk-2"\n')
    deadline = time.monotonic() + 60
    with pytest.raises(openai.AuthenticationError):
        while time.monotonic() < deadline:
            chat.models.list()
