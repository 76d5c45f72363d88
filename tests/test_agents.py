"""Real agents on images, PDFs, retries and the thinking switch. The model is scripted, in token mode."""

import json
from contextlib import ExitStack

import pytest
from agents import Desk
from metrics import counts, requests_in, total
from samples import data_url, pdf, png
from scripted_sglang import ScriptedSglang, kimi_call

ANSWER = "It is all done."


def call(name, **arguments):
    return kimi_call(name, 0, json.dumps(arguments))


def model_that_calls(*calls):
    """A model that makes these calls, one a turn, and then answers."""

    def write(prompt):
        reasoning = "I know what comes next.</think>" if prompt.endswith("<think>") else ""
        return reasoning + [*calls, ANSWER][prompt.count("## Return of ")]

    return write


@pytest.fixture
def start(serve, standin, tmp_path_factory):
    """Gives a desk behind a gateway with default settings, and the jobs that the scripted model gets."""
    with ExitStack() as servers:

        def start(write):
            upstream = servers.enter_context(ScriptedSglang(standin, write))
            gateway = serve("--upstream", upstream.url, "--model", standin)
            return Desk(tmp_path_factory.mktemp("desk"), gateway), upstream.jobs

        yield start


@pytest.mark.parametrize(
    ("agent", "arguments", "look"),
    [
        (Desk.claude_code, [], call("Read", file_path="red.png")),
        (Desk.codex, [], call("view_image", path="red.png")),
        (Desk.opencode, [], call("read", filePath="red.png")),
        (Desk.codex, ["--image", "red.png"], None),
        (Desk.opencode, ["--file", "red.png"], None),
    ],
    ids=["claude-code-reads", "codex-reads", "opencode-reads", "codex-attaches", "opencode-attaches"],
)
def test_an_image_reaches_the_model_beside_ids(start, agent, arguments, look):
    desk, jobs = start(model_that_calls(look) if look else model_that_calls())
    image = png(255, 0, 0)
    (desk.work / "red.png").write_bytes(image)

    assert agent(desk, "What colour is red.png?", *arguments) == ANSWER
    assert jobs[-1].body["image_data"] == [data_url(image)]
    assert jobs[-1].prompt.count("<|media_pad|>") == 1
    assert total(desk.gateway, "chat_fallbacks") == 0
    assert counts(desk.gateway, "repairs") == {}


def test_claude_code_goes_on_after_reading_a_pdf(start):
    desk, jobs = start(
        model_that_calls(call("Read", file_path="paper.pdf"), call("Read", file_path="notes.txt"))
    )
    (desk.work / "paper.pdf").write_bytes(pdf())
    (desk.work / "notes.txt").write_text("marzipan")

    assert desk.claude_code("Read paper.pdf, then notes.txt.") == ANSWER
    assert "which this model cannot read" in jobs[-1].prompt
    assert "marzipan" in jobs[-1].prompt
    assert requests_in(desk.gateway, "tokens") == total(desk.gateway, "requests") == 3


@pytest.mark.parametrize(("variables", "thinks"), [({}, True), ({"MAX_THINKING_TOKENS": "0"}, False)])
def test_claude_code_can_turn_thinking_off(start, variables, thinks):
    desk, jobs = start(model_that_calls())
    events = desk.claude_code_events("Hello", **variables)
    messages = [event["message"] for event in events if event["type"] == "assistant"]
    kinds = [block["type"] for message in messages for block in message["content"]]
    assert kinds == (["thinking", "text"] if thinks else ["text"])
    assert jobs[-1].prompt.endswith("<think>" if thinks else "<think></think>")


class LongReader:
    """A model that reads files until it is asked for a summary. If it stumbles, each turn is first empty."""

    FILES = 12

    def __init__(self, *, stumbles):
        self.stumbles = stumbles
        self.files_read = 0
        self.files_read_at_compaction = None

    def __call__(self, prompt):
        reasoning = "I know what comes next.</think>" if prompt.endswith("<think>") else ""
        if self.files_read_at_compaction is not None or self.files_read == self.FILES:
            return reasoning + ANSWER
        if "<summary>" in prompt.rpartition("## Return of ")[2] and self.files_read:
            self.files_read_at_compaction = self.files_read
            return reasoning + "<summary>The files were read.</summary>"
        if self.stumbles and reasoning:
            return reasoning
        self.files_read += 1
        return reasoning + call("Read", file_path=f"{self.files_read}.txt")


def read_until_compaction(start, *, stumbles):
    """How many files Claude Code read before it compacted, and the context that it says it had then."""
    model = LongReader(stumbles=stumbles)
    desk, _ = start(model)
    for number in range(1, model.FILES + 1):
        (desk.work / f"{number}.txt").write_text("Some plain words fill one line of this long file.\n" * 500)

    events = desk.claude_code_events("Read the files.", CLAUDE_CODE_MAX_CONTEXT_TOKENS="100000")
    assert events[-1]["result"] == ANSWER
    retries = total(desk.gateway, "attempts") - total(desk.gateway, "requests")
    assert retries == (model.files_read if stumbles else 0)
    [boundary] = [event for event in events if event.get("subtype") == "compact_boundary"]
    return model.files_read_at_compaction, boundary["compact_metadata"]["pre_tokens"]


def test_a_retry_on_every_turn_makes_claude_code_compact_no_earlier(start):
    files, tokens = read_until_compaction(start, stumbles=False)
    retried_files, retried_tokens = read_until_compaction(start, stumbles=True)
    print(f"Claude Code compacted after {files} files at {tokens} tokens")
    print(f"With a retry on every turn: after {retried_files} files at {retried_tokens} tokens")
    assert retried_files == files > 3
    assert retried_tokens == pytest.approx(tokens, rel=0.01)
