"""The gateway in front of a real llama.cpp that serves the stand-in. Its figures say nothing about Kimi."""

import pytest
from standin_tasks import count_right_calls, run_tool_loop


@pytest.fixture(scope="module")
def gateways(serve, llama_cpp, standin):
    return {
        "tokens": serve("--upstream", llama_cpp, "--mode", "tokens", "--model", standin),
        "chat": serve("--upstream", llama_cpp, "--mode", "chat"),
    }


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("mode", ["tokens", "chat"])
def test_a_two_round_tool_loop(gateways, mode, stream):
    run_tool_loop(gateways[mode], stream=stream)


def test_empty_turns_get_their_call(direct, gateways):
    theirs, ours = (count_right_calls(client, "empty-turn", 100) for client in (direct, gateways["tokens"]))
    print(f"Right calls in 100 turns with the empty-turn fault: {theirs} direct, {ours} in token mode")
    assert theirs < 50, "the fault did not take"
    assert ours >= 99


@pytest.mark.parametrize("fault", ["bad-json", "call-in-reasoning"])
def test_other_faults_are_mended_in_token_mode(gateways, fault):
    assert count_right_calls(gateways["tokens"], fault, 20) == 20
