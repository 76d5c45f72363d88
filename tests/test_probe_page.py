"""The probe's HTML page in Chromium."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect
from probing import probe

KEY = "sk-page-secret"
MARKUP = "</pre></code><script>document.title='run'</script><img src=x onerror=alert(1)><b id=bold>"
LEAKY, SOUND = "kimi-k2.5 <i>leaky</i>", "kimi-k2.5 sound"
CALL = {"index": 0, "id": "a", "function": {"name": "glob", "arguments": '{"pattern": "*"}'}}
LEAK = "<|tool_call_begin|>functions.glob:0<|tool_call_argument_begin|>{}<|tool_call_end|>"


class TwoModels(BaseHTTPRequestHandler):
    """One model leaks its streamed calls, after some markup and the caller's key."""

    def do_GET(self):
        self.answer("application/json", json.dumps({"data": [{"id": LEAKY}, {"id": SOUND}]}))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if "tools" not in request:
            message, finish = {"content": "hello there"}, "stop"
        elif request["model"] == LEAKY and request["stream"]:
            message, finish = {"content": f"{MARKUP} {self.headers['Authorization']} {LEAK}"}, "stop"
        else:
            message, finish = {"tool_calls": [CALL]}, "tool_calls"
        choice = {"delta" if request["stream"] else "message": message, "finish_reason": finish}
        reply = json.dumps({"choices": [choice]})
        if request["stream"]:
            self.answer("text/event-stream", f"data: {reply}\n\ndata: [DONE]\n\n")
        else:
            self.answer("application/json", reply)

    def answer(self, content_type, body):
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    path = tmp_path_factory.mktemp("probe") / "report.html"
    with ThreadingHTTPServer(("127.0.0.1", 0), TwoModels) as server, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        patch.setenv("TRUETOKEN_UPSTREAM_KEY", KEY)
        models = ["--served-model", LEAKY, "--served-model", SOUND]
        probe(
            f"127.0.0.1:{server.server_port}",
            *models,
            "--check",
            "call",
            "--concurrency",
            "2",
            "--html",
            path,
        )
        server.shutdown()
    return path


@pytest.fixture
def page(browser, report):
    """The open page, which must fetch nothing and complain of nothing."""
    page, events = browser.new_page(), []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.goto(report.as_uri())
    yield page
    page.close()
    assert events == [report.as_uri()]


def test_the_verdict_leads_and_the_comparison_is_drawn(page):
    expect(page.locator("h1")).to_contain_text("FAIL 1 fault")
    expect(page.locator(".origin")).to_have_text(re.compile(r"^20\d\d-.*Z, truetoken \d"))
    expect(page.locator(".finding h3")).to_have_text("1. markers-leak on A, only when streamed")
    expect(page.locator(".bar b")).to_have_text(["8/8", "0/8", "4/4", "4/4"])
    # Each band spans its Wilson interval.
    for bar, interval in zip(
        page.locator(".bar").all(), [(0.68, 1), (0, 0.32), (0.51, 1), (0.51, 1)], strict=True
    ):
        track, band = (bar.locator(part).bounding_box() for part in (".track", ".interval"))
        ends = [(band["x"] + width - track["x"]) / track["width"] for width in (0, band["width"])]
        assert ends == pytest.approx(interval, abs=0.01)


def test_a_models_markup_stays_text_and_the_key_stays_out(page, report):
    response = page.locator(".response").first
    expect(response).to_be_hidden()
    page.get_by_text("Raw exchanges").click()
    page.locator(".exchange summary").first.click()
    expect(response).to_be_visible()
    expect(response).to_contain_text(f"{MARKUP} Bearer [key] {LEAK}")
    expect(page.locator(".target h3").first).to_contain_text(LEAKY)
    expect(page.locator("script, img, i, #bold")).to_have_count(0)
    assert page.title() == "FAIL · truetoken probe"
    assert KEY not in report.read_text()


def test_it_fits_a_phone(page):
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
