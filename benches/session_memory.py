"""Holds many long sessions in one gateway, and prints its memory. Linux only.

    python benches/session_memory.py TRUETOKEN KIMI_FOLDER [SESSIONS]

A scripted vLLM samples nine tenths of each session's 100,000 tokens, as reasoning before calls. That is the
worst case, since the gateway keeps only what was sampled.
"""

import json
import random
import re
import subprocess
import sys
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

ROUNDS = 3
SAMPLED_TOKENS = 30_000
RESULT = " word" * 3_300
TOOLS = [{"type": "function", "function": {"name": "look"}}]
CALL = (
    "</think><|tool_calls_section_begin|><|tool_call_begin|>functions.look:0"
    "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|><|im_end|>"
)


class ScriptedVllm(BaseHTTPRequestHandler):
    output: list[int]
    last_prompt: list[int]

    def do_GET(self) -> None:
        self.reply({"data": [{"id": "kimi-k2.5", "owned_by": "vllm", "max_model_len": 262_144}]})

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        ScriptedVllm.last_prompt = body["prompt"]
        self.reply({"choices": [{"token_ids": self.output, "finish_reason": "stop"}]})

    def reply(self, value: Any) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, format: str, *args: Any) -> None:
        pass


def encode(truetoken: str, model: str, text: str) -> list[int]:
    command = [truetoken, "codec", "encode", "--model", model]
    line = json.dumps({"text": text})
    ids: list[int] = json.loads(subprocess.check_output(command, input=line, text=True))["ids"]
    return ids


def add_round(url: str, messages: list[Any]) -> None:
    body = json.dumps({"messages": messages, "tools": TOOLS}).encode()
    request = urllib.request.Request(f"{url}/v1/chat/completions", body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as response:
        turn = json.load(response)["choices"][0]["message"]
    messages += [turn, {"role": "tool", "tool_call_id": turn["tool_calls"][0]["id"], "content": RESULT}]


def mebibytes(gateway: subprocess.Popen[str], field: str) -> int:
    words = Path(f"/proc/{gateway.pid}/status").read_text().split()
    return int(words[words.index(field) + 1]) >> 10


def measure(gateway: subprocess.Popen[str], url: str, sessions: int) -> None:
    first: list[Any] = []
    remembered: list[int] = []
    for session in range(sessions):
        messages: list[Any] = [{"role": "user", "content": f"Session {session}."}]
        for _ in range(ROUNDS):
            add_round(url, messages)
        if session == 0:
            first = list(messages)
            add_round(url, messages)
            remembered = ScriptedVllm.last_prompt
        if (session + 1) % (sessions // 5) == 0:
            print(f"{session + 1} sessions: {mebibytes(gateway, 'VmRSS:')} MiB")
    print(f"At the peak: {mebibytes(gateway, 'VmHWM:')} MiB")
    add_round(url, first)
    lengths = f"{len(remembered)} tokens while remembered, and {len(ScriptedVllm.last_prompt)} at the end"
    print(f"The first session's next prompt: {lengths}")


def main() -> None:
    truetoken, model, *rest = sys.argv[1:]
    words = random.Random(0).choices(
        [" the", " file", " should", " then", " read", " test"], k=SAMPLED_TOKENS
    )
    ScriptedVllm.output = encode(truetoken, model, "".join(words) + CALL)
    upstream = ThreadingHTTPServer(("127.0.0.1", 0), ScriptedVllm)
    threading.Thread(target=upstream.serve_forever, daemon=True).start()

    flags = ["--upstream", f"http://127.0.0.1:{upstream.server_port}", "--model", model, "--port", "0"]
    with subprocess.Popen([truetoken, "serve", *flags], stderr=subprocess.PIPE, text=True) as gateway:
        try:
            assert gateway.stderr
            addresses = (re.search(r"listening on (\S+)", line) for line in gateway.stderr)
            measure(gateway, next(filter(None, addresses))[1], int(rest[0]) if rest else 1000)
        finally:
            gateway.kill()


if __name__ == "__main__":
    main()
