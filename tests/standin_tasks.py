"""What the stand-in model was trained to do, for any server that runs it."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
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


def run_tool_loop(client, *, stream, keeps_reasoning=False):
    """Two rounds of calls and an answer, each checked. Many agents drop the reasoning."""
    messages = [user("List all .rs files. Then read the file src/main.rs")]
    rounds = [
        (("glob", {"pattern": "*.rs"}), "src/main.rs"),
        (("read_file", {"path": "src/main.rs"}), "hello"),
    ]
    kept_fields = {"role", "content", "tool_calls"}
    if keeps_reasoning:
        kept_fields.add("reasoning_content")
    for expected, result in rounds:
        reply = ask(client, messages, stream=stream, tools=TOOLS, temperature=0)
        choice = reply.choices[0]
        assert (calls(reply), choice.finish_reason) == ([expected], "tool_calls")
        assert choice.message.reasoning_content and not choice.message.content
        messages.append(choice.message.model_dump(include=kept_fields))
        messages.append({"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": result})
    choice = ask(client, messages, stream=stream, tools=TOOLS, temperature=0).choices[0]
    assert choice.finish_reason == "stop"
    assert choice.message.content.startswith("The result is: ") and "hello" in choice.message.content


def count_right_calls(client, fault, turns, *, at_once=4):
    """Of `turns` seeded turns, every other one streamed, how many carry the call that was asked for."""

    def is_right(seed):
        options = {"tools": TOOLS, "temperature": 1, "seed": seed, "max_tokens": 400}
        try:
            return calls(ask(client, with_fault(fault), stream=seed % 2 == 0, **options)) == GLOB_ALL
        except (openai.APIError, json.JSONDecodeError):
            return False

    with ThreadPoolExecutor(at_once) as pool:
        return sum(pool.map(is_right, range(turns)))
