"""The gateway's CPU time with and without --inspect, and the page's speed on a 200,000-token prompt.

Usage: inspector.py TRUETOKEN MODEL [BASELINE]

MODEL is a folder with Kimi's template and tokenizer.json. BASELINE is another build, to compare with the
inspector off. It needs Linux, Chromium, and the packages in .ci/requirements.txt.
"""

import ctypes
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, ClassVar

from playwright.sync_api import Page, sync_playwright
from tokenizers import CompiledTokenizer, Tokenizer

KEY = "for-operators"
ROUNDS = 9
PAGE_ROUNDS = 5
LONG_PROMPT_TOKENS = 200_000
DESCRIPTIONS = {
    "/health": {},
    "/v1/models": {"data": [{"id": "kimi-k2.5", "owned_by": "sglang", "max_model_len": 262144}]},
    "/server_info": {"version": "1.0.1", "incremental_streaming_output": True},
}


class InstantSglang(BaseHTTPRequestHandler):
    """Answers every job at once, with 1,000 tokens in a stream or 50 in a whole reply."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    replies: ClassVar[dict[bool, bytes]] = {}

    @classmethod
    def write_replies(cls, tokenizer: CompiledTokenizer, words: list[int]) -> None:
        ending = tokenizer.encode("</think>Done.<|im_end|>", add_special_tokens=False).ids
        streamed = words[: 1000 - len(ending)] + ending
        events = [job_output([token], count, count == 1000) for count, token in enumerate(streamed, 1)]
        cls.replies[True] = "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]).encode()
        cls.replies[False] = job_output(words[: 50 - len(ending)] + ending, 50, True).encode()

    def do_GET(self) -> None:
        self.reply(json.dumps(DESCRIPTIONS.get(self.path, {})).encode(), "application/json")

    def do_POST(self) -> None:
        is_streamed = b'"stream":true' in self.rfile.read(int(self.headers["Content-Length"]))
        self.reply(self.replies[is_streamed], "text/event-stream" if is_streamed else "application/json")

    def reply(self, body: bytes, content_type: str) -> None:
        self.send_response(200 if self.path in DESCRIPTIONS or self.path == "/generate" else 404)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        pass


def job_output(ids: list[int], count: int, is_last: bool) -> str:
    finish = {"type": "stop", "matched": ids[-1]} if is_last else None
    return json.dumps({"output_ids": ids, "meta_info": {"finish_reason": finish, "completion_tokens": count}})


class Gateway:
    def __init__(self, address: str, process: int) -> None:
        self.address = address
        self.clock = ctypes.c_int()
        ctypes.CDLL(None).clock_getcpuclockid(process, ctypes.byref(self.clock))

    def cpu_seconds_for(self, requests: list[bytes]) -> float:
        before = time.clock_gettime(self.clock.value)
        with closing(HTTPConnection(self.address)) as connection:
            for request in requests:
                connection.request("POST", "/v1/chat/completions", request)
                reply = connection.getresponse().read()
                assert re.search(rb'"finish_reason":"stop"', reply), reply[-500:]
        return time.clock_gettime(self.clock.value) - before


@contextmanager
def serving(command: list[str]) -> Iterator[Gateway]:
    with tempfile.NamedTemporaryFile() as log:
        server = subprocess.Popen(command, stderr=log, env={"TRUETOKEN_INSPECT_KEY": KEY})
        try:
            while not (found := re.search(r"listening on http://(\S+)", Path(log.name).read_text())):
                assert server.poll() is None, Path(log.name).read_text()
                time.sleep(0.05)
            yield Gateway(found[1], server.pid)
        finally:
            server.kill()
            server.wait()


def source_files() -> Iterator[str]:
    """Pieces of Python's own library, as an agent would read them."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        text = path.read_text()
        yield from (text[start : start + 4000] for start in range(0, len(text), 4000))


def long_session(tokenizer: CompiledTokenizer, turns: int) -> list[bytes]:
    """The requests of an agent's turns after its history has reached 200,000 tokens."""
    tool = {"type": "function", "function": {"name": "read_file", "parameters": {"type": "object"}}}
    messages: list[dict[str, Any]] = [{"role": "user", "content": "Review this library."}]
    requests: list[bytes] = []
    tokens = 0
    for number, text in enumerate(source_files()):
        function = {"name": "read_file", "arguments": json.dumps({"path": f"part_{number}.py"})}
        call = {"id": f"call_{number}", "type": "function", "function": function}
        messages.append({"role": "assistant", "reasoning_content": "I will read on.", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": text})
        tokens += len(tokenizer.encode(text, add_special_tokens=False).ids) + 40
        if tokens >= LONG_PROMPT_TOKENS:
            requests.append(json.dumps({"messages": messages, "tools": [tool], "stream": True}).encode())
        if len(requests) == turns:
            break
    return requests


def short_turns(count: int, is_streamed: bool) -> list[bytes]:
    questions = [[{"role": "user", "content": f"Question {number}"}] for number in range(count)]
    return [json.dumps({"messages": messages, "stream": is_streamed}).encode() for messages in questions]


def compare_cpu(name: str, requests: list[bytes], gateways: dict[str, Gateway]) -> None:
    """Ratios are taken within a round, since the machine's speed drifts between them."""
    seconds: dict[str, list[float]] = {kind: [] for kind in gateways}
    for gateway in gateways.values():
        gateway.cpu_seconds_for(requests)
    for number in range(ROUNDS):
        for kind in list(gateways)[:: 1 if number % 2 else -1]:
            seconds[kind].append(gateways[kind].cpu_seconds_for(requests))
    print(f"{name}: {statistics.median(seconds['off']) / len(requests) * 1000:.3f} ms a turn when off")
    for kind in list(gateways)[1:]:
        ratios = sorted(taken / off for taken, off in zip(seconds[kind], seconds["off"], strict=True))
        print(f"  {kind} / off: {statistics.median(ratios):.3f} ({ratios[0]:.2f} to {ratios[-1]:.2f})")


def time_until_drawn(page: Page, act: Callable[[], None], selector: str) -> float:
    began = time.perf_counter()
    act()
    page.wait_for_function("selector => document.querySelector(selector) !== null", arg=selector)
    page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
    return (time.perf_counter() - began) * 1000


def time_views(page: Page) -> dict[str, float]:
    def press(key: str) -> Callable[[], None]:
        return lambda: page.keyboard.press(key)

    def show_boundaries() -> None:
        page.get_by_label("Token boundaries").dispatch_event("click")

    return {
        "open the turn": time_until_drawn(page, press("j"), ".attempt"),
        "its prompt": time_until_drawn(page, press("2"), ".prompt"),
        "token boundaries": time_until_drawn(page, show_boundaries, ".prompt .token:not(.marker)"),
        "its request": time_until_drawn(page, press("3"), ".request"),
        "its session": time_until_drawn(page, press("4"), ".session"),
    }


def time_page(gateway: Gateway) -> None:
    with sync_playwright() as playwright:
        chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.add_init_script(f"sessionStorage.setItem('truetoken-inspect-key', '{KEY}')")
        rounds = []
        for _ in range(PAGE_ROUNDS):
            page.goto(f"http://{gateway.address}/inspect")
            page.wait_for_selector(".turn-row")
            rounds.append(time_views(page))
        print(f"The page, on {page.locator('.turn-row .facts').first.inner_text()}")
        for view in rounds[0]:
            print(f"  {view}: {statistics.median(times[view] for times in rounds):.0f} ms")


def main(binary: str, model: str, baseline: str | None = None) -> None:
    tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json").compile()
    words = tokenizer.encode(Path(__file__).read_text().replace("<", ""), add_special_tokens=False).ids
    InstantSglang.write_replies(tokenizer, [word for word in words if "`" not in tokenizer.decode([word])])
    with ThreadingHTTPServer(("127.0.0.1", 0), InstantSglang) as upstream, ExitStack() as running:
        threading.Thread(target=upstream.serve_forever, daemon=True).start()
        flags = [
            "serve",
            "--port=0",
            f"--upstream=http://127.0.0.1:{upstream.server_port}",
            f"--model={model}",
        ]
        commands = {"off": [binary, *flags], "on": [binary, *flags, "--inspect"]}
        if baseline:
            commands["baseline"] = [baseline, *flags]
        gateways = {kind: running.enter_context(serving(command)) for kind, command in commands.items()}
        compare_cpu("Whole replies of 50 tokens", short_turns(500, False), gateways)
        compare_cpu("Streams of 1,000 tokens", short_turns(100, True), gateways)
        compare_cpu("The same after 200,000 tokens", long_session(tokenizer, 15), gateways)
        time_page(gateways["on"])


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
