"""Measures `serve --capture` on agent sessions: its disk and memory, and what reading the run then takes.

Each size is SESSIONSxTURNS. Needs a release build and Kimi's tokenizer.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import tempfile
import threading
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from throughput import HERE, Command, measure

TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]
CALL = {"id": "a", "type": "function", "function": {"name": "read", "arguments": '{"path": "next.rs"}'}}
TURN = {"role": "assistant", "reasoning_content": "The next file may have it.", "tool_calls": [CALL]}


class CallsForEver(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.reply({"data": [{"id": "kimi-k2.5"}]})

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.reply({"choices": [{"message": TURN, "finish_reason": "tool_calls"}]})

    def reply(self, body: dict[str, Any]) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_: object) -> None:
        pass


def hold_session(gateway: HTTPConnection, number: int, turns: int) -> None:
    messages: list[dict[str, Any]] = [{"role": "user", "content": f"Find bug {number}."}]
    for turn in range(turns):
        body = json.dumps({"messages": messages, "tools": TOOLS}).encode()
        gateway.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
        message = json.load(gateway.getresponse())["choices"][0]["message"]
        result = "".join(f"let value_{line} = read({turn});\n" for line in range(25))
        messages += [
            message,
            {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": result},
        ]


def capture(command: Command, sessions: int, turns: int) -> float:
    """The gateway's peak memory in MB."""
    log_level = os.environ | {"RUST_LOG": "info"}
    gateway = subprocess.Popen([*command, "--port", "0"], stderr=subprocess.PIPE, text=True, env=log_level)
    try:
        assert gateway.stderr
        addresses = (re.search(r"listening on http://([\d.:]+)", line) for line in gateway.stderr)
        connection = HTTPConnection(next(found[1] for found in addresses if found))
        threading.Thread(target=gateway.stderr.read, daemon=True).start()
        for number in range(sessions):
            hold_session(connection, number, turns)
    finally:
        os.kill(gateway.pid, signal.SIGTERM)
    return os.wait4(gateway.pid, 0)[2].ru_maxrss * 1024 / 1e6


def report(args: argparse.Namespace, url: str, size: str, folder: Path) -> None:
    sessions, turns = map(int, size.split("x"))
    run = folder / "run"
    serve: Command = [args.truetoken, "serve", "--upstream", url, "--model", args.model, "--capture", run]
    memory = capture(serve, sessions, turns)
    rows = run / "rows/0-of-1.jsonl"
    with rows.open("rb") as lines:
        count = sum(1 for _ in lines)
    print(f"{size}: {count:,} rows in {rows.stat().st_size / 1e6:.2f} MB; the gateway took {memory:.0f} MB")

    commands: list[Command] = [["export", run, "--out", folder / "train.jsonl"], ["inspect", run]]
    for command in commands:
        seconds, memory = measure([args.truetoken, *command])
        print(f"  {command[0]}: {seconds:.2f} s, {memory:.0f} MB")
    with (folder / "train.jsonl").open() as lines:
        lengths = [len(json.loads(line)["input_ids"]) for line in lines]
    print(f"  {len(lengths):,} exported rows of up to {max(lengths):,} tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="+")
    parser.add_argument("--model", type=Path, required=True, help="a folder with Kimi K2.5's tokenizer")
    parser.add_argument("--truetoken", type=Path, default=HERE.parents[1] / "target/release/truetoken")
    args = parser.parse_args()
    upstream = ThreadingHTTPServer(("127.0.0.1", 0), CallsForEver)
    threading.Thread(target=upstream.serve_forever, daemon=True).start()
    for size in args.sizes:
        with tempfile.TemporaryDirectory() as folder:
            report(args, f"http://127.0.0.1:{upstream.server_port}", size, Path(folder))


if __name__ == "__main__":
    main()
