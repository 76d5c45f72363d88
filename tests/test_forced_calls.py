"""Forced calls over BFCL's schemas, which the stand-in never saw: only the constraint can make them valid."""

import json
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
from turns import ask

# The grammar is slow on a vocabulary this large, so the full 200 take about ten minutes of CPU.
CALLS = int(os.environ.get("FORCED_CALLS", "16"))

# BFCL names its types as Python does.
TYPES = {"dict": "object", "float": "number", "tuple": "array"}


def as_json_schema(schema):
    converted = {key: value for key, value in schema.items() if key in ("description", "enum", "required")}
    if schema["type"] != "any":
        converted["type"] = TYPES.get(schema["type"], schema["type"])
    if "items" in schema:
        converted["items"] = as_json_schema(schema["items"])
    if "properties" in schema:
        converted["properties"] = {
            name: as_json_schema(field) for name, field in schema["properties"].items()
        }
    return converted


def cases(path, count):
    for line in path.read_text().splitlines()[:count]:
        case = json.loads(line)
        functions = [
            {**function, "parameters": as_json_schema(function["parameters"])}
            for function in case["function"]
        ]
        yield case["question"][0], functions


def test_every_forced_call_that_finishes_is_valid(serve, llama_cpp, standin, data):
    gateway = serve("--upstream", llama_cpp, "--mode", "tokens", "--model", standin)

    def outcome(numbered):
        seed, (messages, functions) = numbered
        forced = functions[seed % len(functions)]
        options = {
            "tools": [{"type": "function", "function": function} for function in functions],
            "tool_choice": {"type": "function", "function": {"name": forced["name"]}},
            "extra_body": {"thinking": {"type": "disabled"}, "top_k": 40},
        }
        try:
            choice = ask(gateway, messages, stream=False, seed=seed, max_tokens=120, **options).choices[0]
        except openai.APIError as error:
            return f"error: {error.code}"
        if choice.finish_reason == "length":
            return "cut"
        validator = jsonschema.Draft202012Validator(forced["parameters"])
        calls = [call.function for call in choice.message.tool_calls]
        fit = (
            call.name == forced["name"] and validator.is_valid(json.loads(call.arguments)) for call in calls
        )
        return "valid" if all(fit) else "invalid"

    files = ["BFCL_v4_simple_python.json", "BFCL_v4_multiple.json"]
    all_cases = [case for name in files for case in cases(data / "prompts" / name, CALLS // 2)]
    with ThreadPoolExecutor(4) as pool:
        outcomes = Counter(pool.map(outcome, enumerate(all_cases)))
    print(f"{CALLS} forced calls over BFCL's schemas: {dict(outcomes)}")
    assert outcomes["valid"] > 0 and outcomes["valid"] + outcomes["cut"] == CALLS
