"""The probe on real servers. The stand-in's results say nothing about Kimi."""

import json
import shlex
import shutil
import subprocess

import pytest
from conftest import running
from probing import findings, followed, probe, results

BRIEFLY = ["--trials", "1", "--max-tokens", "48"]
OWN_FAULTS = "call-named,call-none,template,json-format"


@pytest.fixture(scope="module")
def gateway(serve, llama_cpp, standin):
    return str(serve("--upstream", llama_cpp, "--mode", "tokens", "--model", standin).base_url)


@pytest.fixture(scope="module")
def llama_cpps_own_report(llama_cpp, standin):
    return probe(llama_cpp, "--model", standin, "--trials", "1", "--check", OWN_FAULTS)


def test_the_gateway_passes_every_check_on_the_stand_in(serve, standin):
    url = str(serve("--model", standin).base_url)
    report = probe(url, "--model", standin, "--trials", "2", "--costly", "--long-prompt", "2000")
    assert findings(report) == {}
    assert [name for name, result in results(report).items() if result == "not-applicable"] == ["image"]
    assert {results(report)[name] for name in ("call", "foreign-ids", "agent-loop", "cut-call")} == {"pass"}
    assert {results(report)[name] for name in ("messages-api", "responses-api", "prefix-cache")} == {"pass"}


def test_llama_cpps_own_faults_are_named_and_reproduced(llama_cpps_own_report):
    [target] = llama_cpps_own_report["targets"]
    assert (target["server"], target["family"]) == ("llama.cpp", "kimi-k2")
    assert target["server_version"] and target["settings"]["total_slots"] == 4
    found = findings(llama_cpps_own_report)
    assert set(found) == {"tool-choice", "wrong-template", "bad-format"}
    # It reads a named tool as `auto`, and leaks the call that the model writes under `none`.
    assert found["tool-choice"]["checks"] == ["call-named", "call-none"]
    # Kimi's own code declares tools as TypeScript, and the template alone as JSON.
    assert "# Tools" in found["wrong-template"]["evidence"]
    assert "Put the gateway in front" in found["wrong-template"]["fix"]

    answer = subprocess.run(found["wrong-template"]["curl"], shell=True, capture_output=True, check=True)
    assert '[{"' in json.loads(answer.stdout)["prompt"]


def test_the_printed_gateway_removes_llama_cpps_own_faults(llama_cpps_own_report, serve, standin):
    [command] = {finding["serve"]["command"] for finding in llama_cpps_own_report["findings"]}
    url = str(serve(*shlex.split(command)[2:]).base_url)
    report = probe(url, "--model", standin, "--trials", "1", "--check", OWN_FAULTS)
    assert findings(report) == {}
    assert {results(report)[name] for name in ("template", "call-named", "call-none")} == {"pass"}


def test_the_fix_in_the_client_gets_tool_choice_obeyed(llama_cpps_own_report, llama_cpp, tmp_path):
    exchanges = findings(llama_cpps_own_report)["tool-choice"]["exchanges"]
    requests = {exchange["check"]: json.loads(exchange["request"]) for exchange in exchanges}
    named = requests["call-named"]
    name = named["tool_choice"]["function"]["name"]
    named["tools"] = [tool for tool in named["tools"] if tool["function"]["name"] == name]
    named["tool_choice"] = "required"
    del requests["call-none"]["tools"], requests["call-none"]["tool_choice"]
    path = tmp_path / "mended.json"
    path.write_text(json.dumps(list(requests.values())))
    assert findings(probe(llama_cpp, "--requests", path, *BRIEFLY)) == {}


def assert_fix_works(command, arguments, kind, folder, file=None):
    """Starts a faulty server, and then again as the fix of its finding says."""
    with running(command, folder / "faulty.log") as url:
        before = probe(url, *arguments, *BRIEFLY)
    mended = [file if word == "FILE" else word for word in followed(command, findings(before)[kind]["fix"])]
    with running(mended, folder / "mended.log") as url:
        after = probe(url, *arguments, *BRIEFLY)
    assert findings(after) == {}
    assert "not-applicable" not in results(after).values()


@pytest.mark.parametrize(
    ("flags", "check", "kind"),
    [
        ("--skip-chat-parsing --special", "call", "markers-leak"),
        ("--no-jinja", "call", "markers-leak"),
        ("--reasoning-format none", "reasoning", "markers-leak"),
        ("--special", "reasoning", "markers-leak"),
        ("--no-cache-prompt", "prefix-cache", "cache-miss"),
    ],
)
def test_a_restart_as_printed_removes_its_finding(llama_command, tmp_path, flags, check, kind):
    assert_fix_works([*llama_command, *flags.split()], ["--check", check], kind, tmp_path)


def test_the_template_file_mends_a_model_that_needs_no_code(llama_command, standin, data, tmp_path):
    """The stand-in's GGUF has Kimi's template, and the files here say that the model's own is Qwen3's."""
    files = shutil.copytree(standin, tmp_path / "files", ignore=shutil.ignore_patterns("*.safetensors"))
    template = shutil.copy(data / "models" / "qwen3" / "chat_template.jinja", files)
    arguments = ["--check", "template", "--model", files]
    assert_fix_works(llama_command, arguments, "wrong-template", tmp_path, template)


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
