"""The turn inspector's page in Chromium, on a gateway in front of llama.cpp with the stand-in.

With INSPECTOR_SCREENSHOTS set to a folder, each view is saved there, wide and narrow, in light and dark.
"""

import json
import os
import re
from pathlib import Path

import openai
import pytest
from conftest import TRUETOKEN, running
from openai.lib.streaming.chat import ChatCompletionStreamState
from playwright.sync_api import expect
from probing import findings, probe
from scripted_sglang import ScriptedSglang
from standin_tasks import GLOB_ALL, TOOLS, calls, run_tool_loop, with_fault
from turns import user

KEY = "for-operators"
CLIENT_KEY = "sk-ann"
MARKUP = "</div><script>document.title='run'</script><img src=x onerror=alert(1)><b id=bold>"
TABS = ["output", "prompt", "request", "session"]


class Gateway:
    def __init__(self, url):
        self.url = url
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=CLIENT_KEY, max_retries=0)

    def ask(self, request_id, messages, **options):
        headers = {"x-request-id": request_id}
        return self.client.chat.completions.create(
            model="any", messages=messages, extra_headers=headers, **options
        )


def inspecting(upstream, standin, folder):
    keys = folder / "keys.toml"
    keys.write_text(f"ann = '{CLIENT_KEY}'")
    flags = ["--upstream", upstream, "--model", standin, "--keys", keys, "--inspect"]
    return running(["env", f"TRUETOKEN_INSPECT_KEY={KEY}", TRUETOKEN, "serve", *flags], folder / "log")


@pytest.fixture(scope="module")
def gateway(llama_cpp, standin, tmp_path_factory):
    with inspecting(llama_cpp, standin, tmp_path_factory.mktemp("inspector")) as url:
        yield Gateway(url)


@pytest.fixture
def page(browser):
    """A page that must raise no error, and fetch from one gateway alone."""
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    errors = []
    hosts = set()
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
    yield page
    page.close()
    assert errors == [] and len(hosts) == 1


def enter(page, gateway, key=KEY):
    page.goto(f"{gateway.url}/inspect")
    page.get_by_label("TRUETOKEN_INSPECT_KEY").fill(key)
    page.keyboard.press("Enter")


def find(page, request_id):
    page.get_by_label("Request id").fill(request_id)
    expect(page.locator("h2")).to_have_text(request_id)


def open_tab(page, name):
    page.get_by_role("button", name=name, exact=True).click()
    expect(page.locator(".panel")).not_to_contain_text("Loading")


def check_layout(page, name):
    """The view must fit a desk and a phone without scrolling sideways."""
    folder = os.environ.get("INSPECTOR_SCREENSHOTS")
    for width in (390, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        for frame in ("html", "main"):
            assert page.locator(frame).evaluate("frame => frame.scrollWidth <= frame.clientWidth")
        for scheme in ("dark", "light") if folder else ():
            page.emulate_media(color_scheme=scheme)
            page.screenshot(path=Path(folder) / f"{name}-{width}-{scheme}.png")


def test_a_clients_key_opens_nothing(page, gateway):
    gateway.ask("private", [user('Say "a secret"')], temperature=0)
    enter(page, gateway, CLIENT_KEY)
    expect(page.locator("#lock-problem")).to_contain_text("a client's key does not open the inspector")
    assert "secret" not in page.content()
    check_layout(page, "locked")

    enter(page, gateway)
    expect(page.locator(".turn-row").first).to_contain_text("a secret")
    page.get_by_role("button", name="Lock").click()
    expect(page.get_by_label("TRUETOKEN_INSPECT_KEY")).to_be_visible()
    assert "secret" not in page.content()


def test_a_session_is_plotted_as_it_runs_and_read_by_keyboard(page, gateway):
    enter(page, gateway)
    expect(page.locator("#app")).to_be_visible()
    run_tool_loop(gateway.client, stream=True)
    expect(page.locator(".turn-row").first).to_contain_text("The result is")
    check_layout(page, "list")

    page.keyboard.press("j")
    expect(page.locator(".sent .text")).to_contain_text("The result is")
    page.keyboard.press("ArrowDown")
    expect(page.locator(".sent .call")).to_contain_text("read_file")
    page.keyboard.press("2")
    expect(page.locator(".prefix")).to_contain_text("goes on from all of that turn's prompt and output")
    check_layout(page, "prompt")
    page.keyboard.press("3")
    expect(page.locator(".request details[open]")).to_contain_text("src/main.rs")
    check_layout(page, "request")

    page.keyboard.press("4")
    expect(page.locator(".bar")).to_have_count(3)
    context, cached = (int(cell) for cell in page.locator("tr.is-open td").all_inner_texts()[2:4])
    bar = page.locator(".bar.is-open")
    drawn_cached = bar.locator(".cached").bounding_box()["height"]
    drawn_computed = bar.locator(".computed").bounding_box()["height"]
    assert 0 < cached < context
    assert drawn_cached / (drawn_cached + drawn_computed) == pytest.approx(cached / context, abs=0.01)
    check_layout(page, "session")

    page.keyboard.press("Escape")
    expect(page.locator(".turn-row").nth(1)).to_be_focused()
    page.keyboard.press("/")
    expect(page.get_by_label("Request id")).to_be_focused()


def test_an_empty_turn_is_found_shown_saved_and_replayed(page, gateway, llama_cpp, tmp_path):
    options = {"model": "any", "messages": with_fault("empty-turn"), "tools": TOOLS, "temperature": 0}
    stream = gateway.client.chat.completions.create(**options, stream=True)
    state = ChatCompletionStreamState()
    for chunk in stream:
        state.handle_chunk(chunk)
    reply = state.current_completion_snapshot
    assert calls(reply) == GLOB_ALL
    enter(page, gateway)
    page.get_by_label("Filter by fault").select_option("empty-turn")
    expect(page.locator(".turn-row")).to_have_count(1)
    page.get_by_label("Filter by fault").select_option("")
    find(page, stream.response.headers["x-request-id"])

    first, second = page.locator(".attempt").all()
    expect(first).to_contain_text("nothing followed the reasoning")
    assert (
        "".join(first.locator(".reasoning").all_text_contents()) == reply.choices[0].message.reasoning_content
    )
    expect(first.locator(".call")).to_have_count(0)
    expect(first.locator(".discarded").last).to_have_text("<|im_end|>")
    expect(second.locator(".recovery")).to_contain_text("with stopping barred")
    assert '{"pattern": "*"}' in "".join(second.locator(".call").all_text_contents())
    expect(page.locator(".timeline .name")).to_have_text(["Request", "Attempt 1", "Attempt 2", "To client"])
    page.get_by_label("Request id").fill("")
    page.get_by_label("Request id").blur()
    check_layout(page, "attempts")

    with page.expect_download() as saving:
        page.get_by_role("button", name="Save for replay").click()
    saved = tmp_path / saving.value.suggested_filename
    saving.value.save_as(saved)
    expect(page.get_by_role("status")).to_contain_text(f"--requests {saved.name}")
    assert json.loads(saved.read_text())["truetoken"]["attempts"][0]["fault"]["kind"] == "empty-turn"
    assert "empty-turn" in findings(probe(llama_cpp, "--requests", saved, "--trials", "4"))


def test_markup_stays_text_wherever_a_client_or_the_model_puts_it(page, standin, tmp_path):
    arguments = json.dumps({"pattern": MARKUP})
    call = f"<|tool_call_begin|>functions.glob:0<|tool_call_argument_begin|>{arguments}<|tool_call_end|>"
    output = f"{MARKUP}</think>{MARKUP}<|tool_calls_section_begin|>{call}<|tool_calls_section_end|>"
    with ScriptedSglang(standin, lambda _: output) as model, inspecting(model.url, standin, tmp_path) as url:
        gateway = Gateway(url)
        gateway.client = gateway.client.with_options(default_headers={"x-session-id": MARKUP})
        gateway.ask("earlier", [user("Hello")], tools=TOOLS)
        gateway.ask("markup", [user(MARKUP)], tools=TOOLS, extra_body={MARKUP: MARKUP})
        enter(page, gateway)
        find(page, "markup")
        expect(page.locator(".turn-row")).to_contain_text(MARKUP)
        for tab in TABS:
            open_tab(page, tab)
            expect(page.locator(".panel")).to_contain_text(MARKUP)
            expect(page.locator("body script, img, #bold")).to_have_count(0)
        open_tab(page, "prompt")
        expect(page.locator(".prompt")).to_contain_text(MARKUP)
        check_layout(page, "changed-prompt")
    assert page.title() == "Turns · truetoken"


def test_a_long_prompt_is_whole_but_takes_few_elements(page, standin, tmp_path):
    lines = [f"let value_{number} = 北京({number});\n" for number in range(18_000)]
    with (
        ScriptedSglang(standin, lambda _: "</think>Hi.") as model,
        inspecting(model.url, standin, tmp_path) as url,
    ):
        gateway = Gateway(url)
        assert gateway.ask("long", [user("".join(lines))]).usage.prompt_tokens > 200_000
        enter(page, gateway)
        find(page, "long")
        open_tab(page, "prompt")
        assert page.locator(".prompt .tokens").text_content() == model.jobs[0].prompt

        page.get_by_label("Token boundaries").check()
        page.get_by_role("button", name="Go to the end").click()
        expect(page.locator(".prompt .token").last).to_be_in_viewport()
        expect(page.locator(".prompt .token:not(.marker)").last).to_have_text("assistant")
        assert page.locator("*").count() < 10_000


def test_empty_and_error_states_say_what_to_do(page, standin, tmp_path):
    with ScriptedSglang(standin, lambda _: "") as model, inspecting(model.url, standin, tmp_path) as url:
        gateway = Gateway(url)
        enter(page, gateway)
        expect(page.locator("nav")).to_contain_text(f"Point a client at {url}/v1")
        check_layout(page, "empty")

        with pytest.raises(openai.InternalServerError):
            gateway.ask("broken", [user("Hello")])
        with pytest.raises(openai.BadRequestError):
            gateway.ask("refused", [user("Hello")], n=2)
        find(page, "broken")
        expect(page.locator(".findings")).to_contain_text(re.compile("502 empty-turn.*truetoken probe"))
        expect(page.locator(".attempt")).to_have_count(3)
        check_layout(page, "failed")
        find(page, "refused")
        expect(page.locator(".findings")).to_contain_text("`n` must be 1")

        page.get_by_label("Request id").fill("req_unknown")
        expect(page.locator("nav")).to_contain_text("another replica")
        page.get_by_role("button", name="Show all turns").click()
        expect(page.locator(".turn-row")).to_have_count(2)
        page.goto(f"{url}/inspect#turn=1")
        expect(page.locator("main")).to_contain_text("more --inspect-memory")
    expect(page.locator("#outage")).to_contain_text("Check that it is running")
