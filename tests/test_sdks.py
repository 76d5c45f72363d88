"""Each SDK's stream helper runs a two-round tool loop on the stand-in, over each API that it speaks."""

import json
import subprocess
from functools import cache, partial
from pathlib import Path

import anthropic
import openai
import pytest
from conftest import client
from pydantic import TypeAdapter
from turns import ask, user

NODE_CLIENTS = Path(__file__).with_name("node")
TASK = "List all .rs files. Then read the file src/main.rs"
RESULTS = {"glob": "src/main.rs", "read_file": "hello"}
MOST_STEPS = 4


def function(name, description, parameter):
    schema = {"type": "object", "properties": {parameter: {"type": "string"}}, "required": [parameter]}
    return {"name": name, "description": description, "parameters": schema}


FUNCTIONS = [
    function("glob", "Find files by pattern", "pattern"),
    function("read_file", "Read a file", "path"),
]
CHAT_TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
RESPONSES_TOOLS = [{"type": "function", "strict": False, **function} for function in FUNCTIONS]
MESSAGES_TOOLS = [
    {"name": function["name"], "description": function["description"], "input_schema": function["parameters"]}
    for function in FUNCTIONS
]


@pytest.fixture(scope="module")
def in_token_mode(serve, llama_cpp, standin):
    return serve("--upstream", llama_cpp, "--mode", "tokens", "--model", standin)


@pytest.fixture(scope="module")
def over_a_leak(serve, leaking_llama_cpp):
    return serve("--upstream", leaking_llama_cpp, "--mode", "chat")


@pytest.fixture(params=["in_token_mode", "over_a_leak"])
def gateway(request):
    return request.getfixturevalue(request.param)


def anthropic_client(gateway):
    url = str(gateway.base_url).removesuffix("/v1/")
    return anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0, timeout=300)


def anthropic_messages(gateway):
    sdk, history = anthropic_client(gateway), [user(TASK)]
    for _ in range(MOST_STEPS):
        prompt = {"model": "any", "messages": history, "tools": MESSAGES_TOOLS}
        with sdk.messages.stream(**prompt, max_tokens=400, extra_body={"temperature": 0}) as stream:
            text, reply = "".join(stream.text_stream), stream.get_final_message()
        prompt_tokens = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
        assert sdk.messages.count_tokens(**prompt).input_tokens == prompt_tokens
        calls = [block for block in reply.content if block.type == "tool_use"]
        yield {
            "reasoning": reply.content[0].thinking,
            "text": text,
            "calls": [[call.name, call.input] for call in calls],
            "prompt_tokens": prompt_tokens,
        }
        if reply.stop_reason != "tool_use":
            return
        results = [{"type": "tool_result", "tool_use_id": c.id, "content": RESULTS[c.name]} for c in calls]
        history += [{"role": "assistant", "content": reply.content}, user(results)]


def openai_responses(gateway):
    history = [user(TASK)]
    for _ in range(MOST_STEPS):
        prompt = {"model": "any", "input": history, "tools": RESPONSES_TOOLS}
        with gateway.responses.stream(**prompt, temperature=0, store=False) as stream:
            text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
            reply = stream.get_final_response()
        assert gateway.responses.input_tokens.count(**prompt).input_tokens == reply.usage.input_tokens
        calls = [item for item in reply.output if item.type == "function_call"]
        yield {
            "reasoning": reply.output[0].content[0].text,
            "text": text,
            "calls": [[call.name, json.loads(call.arguments)] for call in calls],
            "prompt_tokens": reply.usage.input_tokens,
        }
        if not calls:
            return
        history += reply.output
        history += [
            {"type": "function_call_output", "call_id": c.call_id, "output": RESULTS[c.name]} for c in calls
        ]


def openai_chat(gateway):
    history = [user(TASK)]
    for _ in range(MOST_STEPS):
        reply = ask(gateway, history, stream=True, tools=CHAT_TOOLS, temperature=0)
        message = reply.choices[0].message
        calls = message.tool_calls or []
        yield {
            "reasoning": message.reasoning_content,
            "text": message.content or "",
            "calls": [[call.function.name, json.loads(call.function.arguments)] for call in calls],
            "prompt_tokens": reply.usage.prompt_tokens,
        }
        if not calls:
            return
        history.append(message)
        history += [
            {"role": "tool", "tool_call_id": c.id, "content": RESULTS[c.function.name]} for c in calls
        ]


def ai_sdk(api, gateway):
    if not (NODE_CLIENTS / "node_modules").is_dir():
        pytest.fail("run `npm ci --prefix tests/node` first")
    command = ["node", NODE_CLIENTS / "tool-loop.js", str(gateway.base_url).rstrip("/"), api, TASK]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=300).stdout)


LOOPS = {
    "anthropic": anthropic_messages,
    "openai-responses": openai_responses,
    "openai-chat": openai_chat,
    **{f"ai-sdk-{api}": partial(ai_sdk, api) for api in ["messages", "responses", "chat"]},
}


@pytest.mark.parametrize("sdk", LOOPS)
def test_a_two_round_tool_loop(gateway, sdk):
    steps = list(LOOPS[sdk](gateway))
    calls = [step["calls"] for step in steps]
    assert calls == [[["glob", {"pattern": "*.rs"}]], [["read_file", {"path": "src/main.rs"}]], []]
    assert [step["text"] for step in steps[:2]] == ["", ""]
    assert steps[2]["text"].startswith("The result is: ") and "hello" in steps[2]["text"]
    assert all(step["reasoning"] and "<" not in step["reasoning"] + step["text"] for step in steps)
    assert 0 < steps[0]["prompt_tokens"] < steps[1]["prompt_tokens"] < steps[2]["prompt_tokens"]


def test_the_leaking_upstream_does_leak(leaking_llama_cpp):
    reply = ask(client(leaking_llama_cpp), [user(TASK)], stream=True, tools=CHAT_TOOLS, temperature=0)
    message = reply.choices[0].message
    assert "</think>" in message.content and "<|tool_call_begin|>" in message.content
    assert not message.tool_calls


adapter = cache(TypeAdapter)


def assert_typed(kind, body):
    """The SDKs build their objects without checking them, so this validates as their types say."""
    adapter(kind).validate_json(body)


def events_of(response):
    return [line.removeprefix("data: ") for line in response.iter_lines() if line.startswith("data: ")]


@pytest.mark.parametrize("question", [TASK, "Count to 20"])
@pytest.mark.parametrize("limit", [3, 400])
def test_messages_replies_fit_the_sdks_types(in_token_mode, question, limit):
    create = partial(
        anthropic_client(in_token_mode).messages.with_streaming_response.create,
        model="any",
        messages=[user(question)],
        tools=MESSAGES_TOOLS,
        max_tokens=limit,
        extra_body={"temperature": 0},
    )
    with create() as whole, create(stream=True) as stream:
        assert_typed(anthropic.types.Message, whole.read())
        events = events_of(stream)
    assert "message_stop" in events[-1]
    for event in events:
        if json.loads(event)["type"] != "ping":
            assert_typed(anthropic.types.RawMessageStreamEvent, event)


@pytest.mark.parametrize("question", [TASK, "Count to 20"])
@pytest.mark.parametrize("options", [{}, {"reasoning": {"summary": "auto"}}, {"max_output_tokens": 3}])
def test_responses_fit_the_sdks_types(in_token_mode, question, options):
    create = partial(
        in_token_mode.responses.with_streaming_response.create,
        model="any",
        input=question,
        tools=RESPONSES_TOOLS,
        temperature=0,
        **options,
    )
    with create() as whole, create(stream=True) as stream:
        assert_typed(openai.types.responses.Response, whole.read())
        events = events_of(stream)
    assert json.loads(events[-1])["type"] in ["response.completed", "response.incomplete"]
    for event in events:
        assert_typed(openai.types.responses.ResponseStreamEvent, event)


def test_each_sdk_raises_when_the_prompt_is_too_long(gateway):
    text = "Count to 20. " * 3000
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        anthropic_client(gateway).messages.create(model="any", messages=[user(text)], max_tokens=9)
    for stream in [False, True]:
        with pytest.raises(openai.APIError) as refusal:
            list(gateway.responses.create(model="any", input=text, stream=stream))
        assert refusal.value.code == "context_length_exceeded"
