"""SGLang's token route with a scripted model, for tasks that the stand-in cannot follow.

Replies are shaped as in SGLang 1.0.1 (srt/entrypoints/http_server.py, srt/managers/tokenizer_manager.py).
"""

import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tokenizers import Tokenizer

DESCRIPTIONS = {
    "/health": {},
    "/v1/models": {
        "object": "list",
        "data": [{"id": "kimi-k2.5", "object": "model", "owned_by": "sglang", "max_model_len": 262144}],
    },
    "/model_info": {"model_type": "kimi_k25", "has_image_understanding": True},
    "/server_info": {"version": "1.0.1"},
}


def kimi_call(name, number, arguments):
    return (
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.{name}:{number}"
        f"<|tool_call_argument_begin|>{arguments}<|tool_call_end|><|tool_calls_section_end|>"
    )


@dataclass
class Job:
    body: dict
    prompt: str


class ScriptedSglang(ThreadingHTTPServer):
    """`write` takes a prompt's text, and gives what the model writes before its turn ends."""

    def __init__(self, model_folder, write):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.tokenizer = Tokenizer.from_file(str(model_folder / "tokenizer.json")).compile()
        self.write = write
        self.jobs = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def generate(self, body):
        prompt = self.tokenizer.decode(body["input_ids"], skip_special_tokens=False)
        self.jobs.append(Job(body, prompt))
        ids = self.tokenizer.encode(self.write(prompt) + "<|im_end|>", add_special_tokens=False).ids
        meta_info = {
            "finish_reason": {"type": "stop", "matched": ids[-1]},
            "prompt_tokens": len(body["input_ids"]),
            "completion_tokens": len(ids),
            "cached_tokens": 0,
        }
        return {"output_ids": ids, "meta_info": meta_info}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path in DESCRIPTIONS:
            self.reply("application/json", json.dumps(DESCRIPTIONS[self.path]))
        else:
            self.send_error(404)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != "/generate":
            self.send_error(404)
            return
        reply = json.dumps(self.server.generate(body))
        if body["stream"]:
            self.reply("text/event-stream", f"data: {reply}\n\ndata: [DONE]\n\n")
        else:
            self.reply("application/json", reply)

    def reply(self, content_type, text):
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
