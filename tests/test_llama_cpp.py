"""The gateway in front of a real llama.cpp that serves the stand-in. Its figures say nothing about Kimi."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from turns import ask, user


def tool(name, description, parameter):
    schema = {"type": "object", "properties": {parameter: {"type": "string"}}, "required": [parameter]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


TOOLS = [tool("glob", "Find files by pattern", "pattern"), tool("read_file", "Read a file", "path")]
LIST_FILES = user("What files are in the current directory?")
GLOB_ALL = [("glob", {"pattern": "*"})]


def calls(reply):
    made = reply.choices[0].message.tool_calls or []
    return [(call.function.name, json.loads(call.function.arguments)) for call in made]


def with_fault(fault):
    return [{"role": "system", "content": f"You are a helpful assistant. [fault: {fault}]"}, LIST_FILES]


@pytest.fixture(scope="module")
def gateways(serve, llama_cpp, standin):
    return {
        "tokens": serve("--upstream", llama_cpp, "--mode", "tokens", "--model", standin),
        "chat": serve("--upstream", llama_cpp, "--mode", "chat"),
    }


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("mode", ["tokens", "chat"])
def test_a_two_round_tool_loop(gateways, mode, stream):
    messages = [user("List all .rs files. Then read the file src/main.rs")]
    rounds = [
        (("glob", {"pattern": "*.rs"}), "src/main.rs"),
        (("read_file", {"path": "src/main.rs"}), "hello"),
    ]
    for expected, result in rounds:
        reply = ask(gateways[mode], messages, stream=stream, tools=TOOLS, temperature=0)
        choice = reply.choices[0]
        assert (calls(reply), choice.finish_reason) == ([expected], "tool_calls")
        assert choice.message.reasoning_content and not choice.message.content
        # Like many agents, this one drops the reasoning.
        messages.append(choice.message.model_dump(include={"role", "content", "tool_calls"}))
        messages.append({"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": result})
    choice = ask(gateways[mode], messages, stream=stream, tools=TOOLS, temperature=0).choices[0]
    assert choice.finish_reason == "stop"
    assert choice.message.content.startswith("The result is: ") and "hello" in choice.message.content


def count_right_calls(client, fault, turns):
    """Of `turns` seeded turns, every other one streamed, how many carry the call that was asked for."""

    def is_right(seed):
        options = {"tools": TOOLS, "temperature": 1, "seed": seed, "max_tokens": 400}
        try:
            return calls(ask(client, with_fault(fault), stream=seed % 2 == 0, **options)) == GLOB_ALL
        except (openai.APIError, json.JSONDecodeError):
            return False

    with ThreadPoolExecutor(4) as pool:
        return sum(pool.map(is_right, range(turns)))


def test_empty_turns_get_their_call(direct, gateways):
    theirs, ours = (count_right_calls(client, "empty-turn", 100) for client in (direct, gateways["tokens"]))
    print(f"Right calls in 100 turns with the empty-turn fault: {theirs} direct, {ours} in token mode")
    assert theirs < 50, "the fault did not take"
    assert ours >= 99


@pytest.mark.parametrize("fault", ["bad-json", "call-in-reasoning"])
def test_other_faults_are_mended_in_token_mode(gateways, fault):
    assert count_right_calls(gateways["tokens"], fault, 20) == 20
