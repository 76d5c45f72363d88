"""`truetoken serve` with no flags: the default model on the embedded engine."""

import json

import jiter
import jsonschema
import openai
import pytest
from llama import Llama
from turns import ask, user

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [user("What is the capital of France?")]
PROMPT = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
    "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
)
CITY = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 30},
        "continent": {"enum": ["Africa", "Asia", "Europe"]},
        "districts": {"type": "integer", "minimum": 1, "maximum": 99},
        "rivers": {"type": "array", "items": {"$ref": "#/$defs/name"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["city", "continent", "districts", "rivers"],
    "additionalProperties": False,
    "$defs": {"name": {"type": "string", "pattern": "^[A-Z][a-z]{2,9}$"}},
}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.fixture(scope="module")
def gateway(serve):
    return serve()


@pytest.fixture(scope="module")
def llama():
    return Llama(MODEL)


def test_a_cached_prefix_serves_only_the_caller_that_sent_it(gateway):
    def cached_tokens(caller):
        reply = ask(gateway, QUESTION, stream=False, max_tokens=2, user=caller)
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached_tokens(caller) > 0 for caller in ["ann", "bob", "ann"]] == [False, False, True]


def test_it_lists_its_model(gateway):
    assert [model.id for model in gateway.models.list()] == [MODEL]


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


def answer_in_format(gateway, response_format, seed):
    """The choice for this seed, which must be the same streamed or not."""
    question = [user('What is the capital of France? Answer in JSON, with the key "city".')]
    options = {"response_format": response_format, "seed": seed, "temperature": 0.7, "max_tokens": 300}
    whole = ask(gateway, question, stream=False, **options).choices[0]
    streamed = ask(gateway, question, stream=True, **options).choices[0]
    assert (whole.message.content, whole.finish_reason) == (streamed.message.content, streamed.finish_reason)
    return whole


@pytest.mark.parametrize("seed", range(4))
def test_an_answer_fits_its_schema(gateway, seed):
    choice = answer_in_format(gateway, schema_format(CITY), seed)
    assert choice.finish_reason == "stop"
    jsonschema.validate(json.loads(choice.message.content), CITY)


def test_a_json_object_is_whole_unless_the_limit_cuts_it(gateway):
    choices = [answer_in_format(gateway, {"type": "json_object"}, seed) for seed in range(4)]
    # Nothing bounds such an object, and so small a model sometimes adds keys until the limit.
    assert sum(choice.finish_reason == "stop" for choice in choices) >= 2
    for choice in choices:
        was_cut = choice.finish_reason == "length"
        assert isinstance(jiter.from_json(choice.message.content.encode(), partial_mode=was_cut), dict)


def test_a_schema_that_cannot_be_compiled_leaves_the_answer_free(gateway):
    lookahead = schema_format({"type": "string", "pattern": "^(?=P)"})
    reply = ask(gateway, QUESTION, stream=False, temperature=0, max_tokens=3, response_format=lookahead)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("The capital of", "length")


@pytest.mark.parametrize("stream", [False, True])
def test_a_last_assistant_message_is_continued(gateway, stream):
    messages = [*QUESTION, {"role": "assistant", "content": "The capital of France"}]
    reply = ask(gateway, messages, stream=stream, temperature=0)
    assert reply.choices[0].message.content == " is Paris."
    assert reply.usage.prompt_tokens == 37 + 4


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0.5, "seed": 1, "response_format": schema_format({"enum": ["Rome"]})},
    ],
    ids=["free", "masked"],
)
def test_logprobs_are_those_of_the_models_own_distribution(gateway, llama, stream, options):
    choice = ask(gateway, QUESTION, stream=stream, logprobs=True, top_logprobs=3, **options).choices[0]
    steps = choice.logprobs.content
    assert "".join(step.token for step in steps).removesuffix("<|im_end|>") == choice.message.content

    prompt = llama.tokenizer.encode(PROMPT).ids
    output = [llama.tokenizer.encode(step.token).ids[0] for step in steps]
    expected = llama.logprobs(prompt + output)[len(prompt) - 1 : -1]
    for step, token, row in zip(steps, output, expected, strict=True):
        assert step.logprob == pytest.approx(row[token], abs=1e-3)
        top = (-row).argsort()[:3]
        assert [other.logprob for other in step.top_logprobs] == pytest.approx(row[top].tolist(), abs=1e-3)
        spellings = [llama.tokenizer.decode([other], skip_special_tokens=False) for other in top]
        assert [other.token for other in step.top_logprobs] == spellings


def test_what_it_cannot_honour_is_refused_by_name(gateway):
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(gateway, QUESTION, stream=False, n=2)
    assert refusal.value.param == "n"
