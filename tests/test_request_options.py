"""Formats, prefills, log-probabilities, budgets and `tool_choice`, on real SGLang and llama.cpp."""

import json
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import jsonschema
import openai
import pytest
from conftest import client
from standin_tasks import LIST_FILES, TOOLS
from turns import ask, user

ANSWERS = int(os.environ.get("SCHEMA_ANSWERS", "8"))

SAY = user('Say "hello there"')
COUNT = user("Count to 9")

streamed_or_not = pytest.mark.parametrize("stream", [False, True])


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


# The stand-in never saw a schema, so only the constraint can make an answer valid. It would not know
# when to close a free string or number, so each value here is bounded.
SCHEMAS = [
    record(done={"type": "boolean"}),
    record(mood={"enum": ["glad", "sad"]}, stars={"type": "integer", "minimum": 1, "maximum": 5}),
    record(word={"type": "string", "maxLength": 12}),
    record(
        place=record(city={"enum": ["Paris", "北京"]}),
        tags={"type": "array", "items": {"enum": ["a", "b"]}, "maxItems": 2},
    ),
]


@dataclass
class Ways:
    """Clients for one server."""

    name: str
    direct: openai.OpenAI
    tokens: openai.OpenAI
    chat: openai.OpenAI


@pytest.fixture(scope="module", params=["llama_cpp", "sglang", "bare_sglang"])
def server(request, serve, standin):
    found = request.getfixturevalue(request.param)
    url = found if request.param == "llama_cpp" else found.url
    return Ways(
        name=request.param,
        direct=client(url),
        tokens=serve("--upstream", url, "--mode", "tokens", "--model", standin),
        chat=serve("--upstream", url, "--mode", "chat"),
    )


def test_every_answer_under_a_schema_is_finished_and_valid_after_reasoning(server):
    def outcome(seed):
        schema = SCHEMAS[seed // 2 % len(SCHEMAS)]
        options = {
            "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}},
            "temperature": 1,
            "seed": seed,
            "max_tokens": 200,
        }
        try:
            choice = ask(server.tokens, [SAY], stream=seed % 2 == 0, **options).choices[0]
        except openai.APIError as error:
            return f"error: {error.message}"
        if choice.finish_reason != "stop":
            return f"cut: {choice.message.content!r:.60}"
        if not getattr(choice.message, "reasoning_content", None):
            return "no reasoning"
        is_valid = jsonschema.Draft202012Validator(schema).is_valid(json.loads(choice.message.content))
        return "valid" if is_valid else "invalid"

    with ThreadPoolExecutor(4) as pool:
        outcomes = Counter(pool.map(outcome, range(ANSWERS)))
    print(f"{ANSWERS} answers under a schema on {server.name}: {dict(outcomes)}")
    assert outcomes == {"valid": ANSWERS}


@streamed_or_not
@pytest.mark.parametrize("mode", ["tokens", "chat"])
def test_a_prefill_is_continued_and_not_repeated(server, mode, stream):
    gateway = getattr(server, mode)
    options = {"temperature": 0, "max_tokens": 100, "reasoning_effort": "none"}
    whole = ask(gateway, [COUNT], stream=stream, **options).choices[0].message.content
    start = whole[: whole.index("3") + 1]
    messages = [COUNT, {"role": "assistant", "content": start}]
    switch = {"continue_final_message": True, "add_generation_prompt": False}
    choice = ask(gateway, messages, stream=stream, extra_body=switch, **options).choices[0]
    assert (start + choice.message.content, choice.finish_reason) == (whole, "stop")


@streamed_or_not
def test_log_probabilities_are_the_servers_own(server, stream):
    options = {
        "temperature": 1,
        "seed": 7,
        "logprobs": True,
        "top_logprobs": 3,
        "max_tokens": 40,
        "extra_body": {"chat_template_kwargs": {"thinking": False, "enable_thinking": False}, "top_k": 1},
    }
    # The first request fills the cache, after which the same prompt is computed in the same way.
    ask(server.direct, [SAY], stream=False, **options)
    theirs = ask(server.direct, [SAY], stream=False, **options).choices[0].logprobs.content
    choice = ask(server.tokens, [SAY], stream=stream, **options).choices[0]
    ours = choice.logprobs.content
    # The last entry is for the token that ends the turn, which llama.cpp leaves unspelled.
    assert [entry.token for entry in ours[:-1]] == [entry.token for entry in theirs[:-1]]
    assert "".join(entry.token for entry in ours[:-1]) == choice.message.content == "hello there"
    for our, their in zip(ours, theirs, strict=True):
        assert our.logprob == pytest.approx(their.logprob, abs=1e-5)
        our_top = [top.logprob for top in our.top_logprobs]
        assert our_top == pytest.approx([top.logprob for top in their.top_logprobs], abs=1e-4)


@streamed_or_not
def test_a_thinking_budget_closes_the_reasoning(server, stream):
    free = ask(server.tokens, [SAY], stream=stream, temperature=0)
    budget = {"thinking": {"type": "enabled", "budget_tokens": 3}}
    held = ask(server.tokens, [SAY], stream=stream, temperature=0, max_tokens=100, extra_body=budget)
    first_words = free.choices[0].message.reasoning_content.split()[:3]
    assert held.choices[0].message.reasoning_content.split() == first_words
    assert held.usage.completion_tokens < free.usage.completion_tokens
    assert (held.choices[0].message.content, held.choices[0].finish_reason) == ("hello there", "stop")


@streamed_or_not
def test_no_call_is_made_under_tool_choice_none(server, stream):
    options = {"tools": TOOLS, "tool_choice": "none", "temperature": 0, "max_tokens": 100}
    message = ask(server.tokens, [LIST_FILES], stream=stream, **options).choices[0].message
    assert not message.tool_calls
    assert message.content.strip() and message.content != message.reasoning_content
    assert "<|" not in message.content and "functions." not in message.content
