"""Our `tokenizer.json` loader against Hugging Face's `tokenizers`, on real vocabularies."""

import json
import random
import shutil
import subprocess
from pathlib import Path

import pytest
from conftest import TRUETOKEN
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

ROOT = Path(__file__).parents[1]
SPACES = [" ", "  ", "\n", "\r\n", "\t", "\n\n    ", *"\u00a0\u3000\u2028\x00\x1c\x7f\x85\ufeff\u200d"]
WORDS = """
    a the Hello camelCase HTTPServer snake_case 's 'LL don't \u017f \u212a İ ß é e\u0301 \ufb01
    1 42 12345678 3.14 ½ Ⅷ ٣٤ ... == -> {" "} </ <| |> \\ # _ Ġ ▁
    北京 こんにちは 한국어 Привет مرحبا हिन्दी ไทย 🦀 👩\u200d👧 🇩🇪 \U0010ffff
"""
PIECES = SPACES + WORDS.split()


@pytest.fixture(params=["stand-in", "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def vocabulary(request, data, tmp_path):
    """A `tokenizer.json` in a folder of its own, where no other file can take its place."""
    if request.param == "stand-in":
        source = request.getfixturevalue("standin") / "tokenizer.json"
    else:
        source = hf_hub_download(request.param, "tokenizer.json")
    return Path(shutil.copy(source, tmp_path))


def codec(verb, folder, lines):
    command = [TRUETOKEN, "codec", verb, "--model", folder]
    text = "".join(json.dumps(line) + "\n" for line in lines)
    answers = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
    return [json.loads(answer) for answer in answers.splitlines()]


def test_ids_and_text_are_the_references(vocabulary):
    reference = Tokenizer.from_file(vocabulary).compile()
    markers = [token["content"] for token in json.loads(vocabulary.read_bytes())["added_tokens"][:12]]
    generator = random.Random(7)
    texts = ["".join(generator.choices(PIECES + markers, k=generator.randint(1, 24))) for _ in range(3000)]
    texts += [piece * 300 for piece in PIECES]
    texts += [path.read_text() for path in [*ROOT.glob("docs/*.md"), *ROOT.glob("crates/codec/src/*.rs")]]

    encoded = codec("encode", vocabulary.parent, [{"text": text} for text in texts])
    decoded = codec("decode", vocabulary.parent, encoded)
    for text, ours, back in zip(texts, encoded, decoded, strict=True):
        assert ours["ids"] == reference.encode(text, add_special_tokens=False).ids, repr(text[:200])
        assert back["text"] == reference.decode(ours["ids"], skip_special_tokens=False), repr(text[:200])
