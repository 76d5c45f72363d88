"""The probe on real servers. The stand-in's results say nothing about Kimi."""

import json
import subprocess

import pytest
from probing import findings, probe, results


@pytest.fixture(scope="module")
def gateway(serve, llama_cpp, standin):
    return str(serve("--upstream", llama_cpp, "--mode", "tokens", "--model", standin).base_url)


def test_the_gateway_passes_every_check_on_the_stand_in(serve, standin):
    report = probe(str(serve("--model", standin).base_url), "--trials", "2")
    assert findings(report) == {}
    assert [name for name, result in results(report).items() if result == "not-applicable"] == ["template"]
    assert {results(report)[name] for name in ("call", "foreign-ids", "agent-loop", "cut-call")} == {"pass"}


def test_llama_cpps_own_faults_are_named_and_reproduced(llama_cpp, standin):
    report = probe(llama_cpp, "--model", standin, "--check", "call-named,call-none,template")
    found = findings(report)
    assert set(found) == {"tool-choice", "wrong-template"}
    assert (report["targets"][0]["server"], report["targets"][0]["family"]) == ("llama.cpp", "kimi-k2")
    # It reads a named tool as `auto`, and leaks the call that the model writes under `none`.
    assert found["tool-choice"]["checks"] == ["call-named", "call-none"]
    # Kimi's own code declares tools as TypeScript, and the template alone as JSON.
    assert "# Tools" in found["wrong-template"]["evidence"]

    answer = subprocess.run(found["wrong-template"]["curl"], shell=True, capture_output=True, check=True)
    assert '[{"' in json.loads(answer.stdout)["prompt"]


def test_a_model_that_ends_its_turn_is_told_from_a_parser(llama_cpp, gateway, standin):
    arguments = ["--model", standin, "--check", "call", "--system", "[fault: empty-turn]"]
    report = probe(llama_cpp, gateway, *arguments)
    [finding] = report["findings"]
    assert (finding["target"], finding["kind"], finding["streaming_only"]) == (0, "empty-turn", False)
    assert finding["cause"].startswith("The model itself ends the turn")
    assert finding["serve"]["covers"] == "yes"


def test_a_model_without_tools_or_reasoning_has_no_fault(serve):
    report = probe(str(serve().base_url), "--trials", "1", "--max-tokens", "64")
    assert findings(report) == {}
    assert {results(report)[name] for name in ("reasoning", "call", "agent-loop")} == {"not-applicable"}
    assert results(report)["usage"] == "pass"
