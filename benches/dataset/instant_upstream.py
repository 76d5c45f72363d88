"""A chat API that answers at once, so that a benchmark measures its client. Prints its URL, then serves.

Usage: instant_upstream.py GSM8K.jsonl ANSWERS_IN_REASONING
"""

import asyncio
import json
import re
import sys
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

MODEL = "moonshotai/kimi-k2.5"


def response(body: object) -> bytes:
    text = json.dumps(body).encode()
    return b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s" % (
        len(text),
        text,
    )


def completions(answers: list[str], in_reasoning: int) -> Iterator[bytes]:
    for at in range(1, len(answers) - in_reasoning):
        reasoning = "\n".join(answers[at : at + in_reasoning])
        message = {"role": "assistant", "reasoning": reasoning, "content": answers[at - 1]}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        usage = {"prompt_tokens": 70, "completion_tokens": 400, "total_tokens": 470, "cost": 0.001}
        envelope = {"id": "gen-1", "object": "chat.completion", "created": 1, "model": MODEL}
        yield response(envelope | {"provider": "Instant", "choices": [choice], "usage": usage})


async def main() -> None:
    answers = [json.loads(line)["answer"] for line in Path(sys.argv[1]).read_bytes().splitlines()]
    replies = cycle(list(completions(answers, int(sys.argv[2]))))
    models = response({"data": [{"id": MODEL, "top_provider": {}}]})

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while True:
                length = re.search(rb"(?i)content-length: *(\d+)", await reader.readuntil(b"\r\n\r\n"))
                await reader.readexactly(int(length[1]) if length else 0)
                writer.write(next(replies) if length else models)
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    server = await asyncio.start_server(serve, "127.0.0.1", 0, backlog=1024)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
