"""`truetoken serve` with no flags: the default model on the embedded engine."""

import openai
import pytest
from turns import ask, user

QUESTION = [user("What is the capital of France?")]


@pytest.fixture(scope="module")
def gateway(serve):
    return serve()


def test_it_lists_its_model(gateway):
    assert [model.id for model in gateway.models.list()] == ["HuggingFaceTB/SmolLM2-135M-Instruct"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "content", "finish"),
    [
        ({}, "The capital of France is Paris.", "stop"),
        ({"max_tokens": 3}, "The capital of", "length"),
        ({"stop": [" is"]}, "The capital of France", "stop"),
    ],
)
def test_greedy_answers_equal_those_of_vllm_and_llama_cpp(gateway, stream, options, content, finish):
    reply = ask(gateway, QUESTION, stream=stream, temperature=0, **options)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (content, finish)
    assert reply.usage.prompt_tokens == 37


def test_a_seed_decides_the_text_streamed_or_not(gateway):
    def story(seed, stream):
        reply = ask(gateway, [user("Tell a story.")], stream=stream, seed=seed, temperature=1, max_tokens=24)
        return reply.choices[0].message.content

    assert story(1, stream=False) == story(1, stream=True) != story(2, stream=False)


@pytest.mark.parametrize(("name", "value"), [("n", 2), ("response_format", {"type": "json_object"})])
def test_what_it_cannot_honour_is_refused_by_name(gateway, name, value):
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(gateway, QUESTION, stream=False, **{name: value})
    assert refusal.value.param == name
