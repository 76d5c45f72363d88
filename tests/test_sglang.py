"""The gateway in front of real SGLang, which serves the stand-in. Its figures say nothing about Kimi."""

import json
import os
from functools import cache

import jsonschema
import openai
import pytest
import requests
from conftest import client
from metrics import counts, requests_in
from probing import findings, probe
from samples import data_url, png
from scripted_sglang import ScriptedSglang
from sglang_server import MODEL
from standin_tasks import GLOB_ALL, LIST_FILES, TOOLS, calls, count_right_calls, run_tool_loop
from turns import ask, user

EMPTY_TURNS = int(os.environ.get("EMPTY_TURNS", "20"))

# A valid schema, with a lookbehind that SGLang's grammar engine cannot compile.
UNCOMPILABLE = {
    "type": "object",
    "properties": {"pattern": {"type": "string", "pattern": r"^(?<!a)\*$"}},
    "required": ["pattern"],
}

streamed_or_not = pytest.mark.parametrize("stream", [False, True])
both_modes = pytest.mark.parametrize("mode", ["tokens", "chat"])
both_servers = pytest.mark.parametrize("server", ["parsers", "bare"])


@pytest.fixture(scope="module")
def gateway(serve, sglang_servers):
    """Gives a gateway that is told only the server's URL and the mode."""

    @cache
    def start(server, mode):
        return serve("--upstream", sglang_servers[server].url, "--mode", mode)

    return start


@streamed_or_not
@both_modes
@both_servers
def test_a_two_round_tool_loop(gateway, server, mode, stream):
    run_tool_loop(gateway(server, mode), stream=stream)


@pytest.mark.parametrize(("server", "mode"), [("parsers", "tokens"), ("bare", "tokens"), ("parsers", "chat")])
def test_healthy_rounds_count_no_repair(gateway, server, mode):
    before = counts(gateway(server, mode), "repairs")
    run_tool_loop(gateway(server, mode), stream=True, keeps_reasoning=True)
    assert counts(gateway(server, mode), "repairs") == before


@both_servers
def test_the_loop_needs_neither_the_models_name_nor_its_files(serve, sglang_servers, server):
    with sglang_servers[server].folder_hidden():
        gateway = serve("--upstream", sglang_servers[server].url)
        for stream in (False, True):
            run_tool_loop(gateway, stream=stream)
        assert requests_in(gateway, "chat") == 6


@streamed_or_not
def test_a_model_of_no_known_family_gets_its_servers_own_ids_back(serve, sglang, stream):
    """The model imitates any other id, and SGLang's parser then drops the second round's call."""
    run_tool_loop(serve("--upstream", sglang.url, "--mode", "chat", "--family", "plain"), stream=stream)


def test_empty_turns_get_their_call(gateway, sglang):
    direct = count_right_calls(client(sglang.url), "empty-turn", EMPTY_TURNS, at_once=10)
    ours = count_right_calls(gateway("parsers", "tokens"), "empty-turn", EMPTY_TURNS, at_once=10)
    print(f"Right calls in {EMPTY_TURNS} empty turns on SGLang: {direct} direct, {ours} in token mode")
    assert direct < EMPTY_TURNS / 2, "the fault did not take"
    assert ours == EMPTY_TURNS


def test_empty_turns_get_their_call_in_chat_mode_without_parsers(gateway):
    ours = count_right_calls(gateway("bare", "chat"), "empty-turn", EMPTY_TURNS, at_once=10)
    print(f"Right calls in {EMPTY_TURNS} empty turns on SGLang without parsers: {ours} in chat mode")
    assert ours == EMPTY_TURNS


@streamed_or_not
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "glob"}}])
def test_a_forced_call_that_arrives_as_json_in_the_content_is_a_call(gateway, choice, stream):
    options = {"tools": TOOLS, "tool_choice": choice, "temperature": 0, "max_tokens": 100}
    reply = ask(gateway("bare", "chat"), [LIST_FILES], stream=stream, **options)
    assert (calls(reply), reply.choices[0].finish_reason) == (GLOB_ALL, "tool_calls")
    assert not reply.choices[0].message.content


def test_the_probe_names_the_missing_flags(sglang, bare_sglang):
    arguments = ["--check", "reasoning,call", "--trials", "1"]
    assert findings(probe(sglang.url, *arguments)) == {}
    report = probe(bare_sglang.url, *arguments)
    fixes = " ".join(finding["fix"] for finding in report["findings"])
    assert "--reasoning-parser kimi_k2" in fixes
    assert "--tool-call-parser kimi_k2" in fixes


def test_a_kv_pool_smaller_than_the_context_still_answers(gateway, bare_sglang):
    [card] = client(bare_sglang.url).models.list().data
    pool = requests.get(f"{bare_sglang.url}/server_info", timeout=60).json()["max_total_num_tokens"]
    assert pool < card.max_model_len
    for limit in ({}, {"max_tokens": card.max_model_len - 100}):
        choice = ask(gateway("bare", "tokens"), [user("Hello")], stream=False, **limit).choices[0]
        assert choice.finish_reason == "stop" and choice.message.content


def test_requests_follow_the_servers_preferred_sampling(gateway):
    """SGLang's log-probabilities are taken after the temperature, so they show which one was used."""

    def first_alternatives(**sampling):
        options = {"max_tokens": 1, "logprobs": True, "top_logprobs": 3, "reasoning_effort": "none"}
        reply = ask(gateway("bare", "tokens"), [user("Hello")], stream=False, **options, **sampling)
        return [top.logprob for top in reply.choices[0].logprobs.content[0].top_logprobs]

    # The first request fills the cache, after which the same prompt is computed in the same way.
    first_alternatives()
    assert first_alternatives() == pytest.approx(first_alternatives(temperature=0.6), rel=0.02)
    assert first_alternatives() != pytest.approx(first_alternatives(temperature=1), rel=0.2)


@streamed_or_not
def test_a_refused_grammar_for_an_answer_is_an_error_and_delivers_nothing(gateway, stream):
    """In a stream, SGLang's refusal carries a false id 0, which reads as `!`."""
    request = {
        "model": MODEL,
        "messages": [user("Hello")],
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": UNCOMPILABLE}},
        "reasoning_effort": "none",
        "max_tokens": 200,
    }
    delivered = []
    with pytest.raises(openai.APIError, match="format"):
        reply = gateway("parsers", "tokens").chat.completions.create(**request, stream=stream)
        for chunk in reply if stream else []:
            delivered += [choice.delta.content for choice in chunk.choices if choice.delta.content]
    assert delivered == []


@streamed_or_not
def test_a_refused_grammar_for_a_call_leaves_no_trace_in_it(gateway, sglang, stream):
    job = {"text": "Hello", "sampling_params": {"json_schema": json.dumps(UNCOMPILABLE)}}
    assert requests.post(f"{sglang.url}/generate", json=job, timeout=60).status_code == 400

    glob = {"name": "glob", "description": "Find files by pattern", "parameters": UNCOMPILABLE}
    options = {
        "tools": [{"type": "function", "function": glob}],
        "tool_choice": {"type": "function", "function": {"name": "glob"}},
        "temperature": 0,
        "max_tokens": 200,
    }
    reply = ask(gateway("parsers", "tokens"), [LIST_FILES], stream=stream, **options)
    assert calls(reply) == GLOB_ALL
    assert not reply.choices[0].message.content


def test_a_job_with_an_image_fits_sglangs_own_schema(serve, sglang, standin):
    """The stand-in sees no images, so a scripted server takes the job, and the real one gives the schema."""
    url = data_url(png(255, 0, 0))
    content = [{"type": "text", "text": "What is this?"}, {"type": "image_url", "image_url": {"url": url}}]
    with ScriptedSglang(standin, lambda _: "It is red.</think>A red square.") as scripted:
        ask(serve("--upstream", scripted.url, "--model", standin), [user(content)], stream=True)
    [job] = scripted.jobs
    assert job.body["image_data"] == [url]

    components = requests.get(f"{sglang.url}/openapi.json", timeout=60).json()["components"]
    schema = components["schemas"]["GenerateReqInput"]
    jsonschema.validate(job.body, schema | {"components": components, "additionalProperties": False})


# Last, since the tests after it would all fail with the server.
@both_modes
@both_servers
def test_an_id_outside_the_vocabulary_leaves_the_server_alive(gateway, sglang_servers, server, mode):
    url = f"{gateway(server, mode).base_url}completions"
    request = {"model": MODEL, "max_tokens": 1}
    assert requests.post(url, json=request | {"prompt": [999999]}, timeout=60).status_code == 400
    assert requests.post(url, json=request | {"prompt": "The user"}, timeout=60).status_code == 200
    assert sglang_servers[server].is_healthy()
