"""The script that people write for themselves: asyncio, the openai SDK and tiktoken, for Kimi K2.5.

It has its one prompt layout built in, and does not check, retry on its own, or resume.

Usage: plain_script.py PROMPTS.jsonl ROWS.jsonl MODEL_FOLDER URL
"""

import asyncio
import base64
import json
import sys
from pathlib import Path

import openai
import tiktoken

CONCURRENCY = 128
PROMPT = "<|im_user|>user<|im_middle|>{}<|im_end|><|im_assistant|>assistant<|im_middle|><think>"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LEAD, CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
SPLIT = (
    rf"\p{{Han}}+|{LEAD}{UPPER}*{LOWER}+{CONTRACTION}|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def load_encoding(folder: Path) -> tiktoken.Encoding:
    lines = map(str.split, (folder / "tiktoken.model").read_text().splitlines())
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    added = json.loads((folder / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    markers = {token["content"]: int(rank) for rank, token in added.items()}
    return tiktoken.Encoding("kimi", pat_str=SPLIT, mergeable_ranks=ranks, special_tokens=markers)


async def main(prompts: Path, out: Path, model: Path, url: str) -> None:
    encoding, client = load_encoding(model), openai.AsyncOpenAI(base_url=url, api_key="unused")
    with prompts.open() as lines, out.open("w") as rows:

        async def work() -> None:
            for line in lines:
                text = json.loads(line)["prompt"]
                reply = await client.chat.completions.create(
                    model="moonshotai/kimi-k2.5", messages=[{"role": "user", "content": text}]
                )
                turn = reply.choices[0].message.to_dict()
                asked = PROMPT.format(text)
                written = f"{turn['reasoning']}</think>{turn['content']}<|im_end|>"
                prompt, output = (encoding.encode(part, allowed_special="all") for part in (asked, written))
                ids = {"input_ids": prompt + output, "loss_mask": [0] * len(prompt) + [1] * len(output)}
                rows.write(json.dumps(ids | {"messages": [{"role": "user", "content": text}, turn]}) + "\n")

        await asyncio.gather(*(work() for _ in range(CONCURRENCY)))


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4]))
