"""Real servers on loopback, and official SDK clients for them.

The tests run the binary that `cargo build` made, or TRUETOKEN_BIN. Those on the stand-in model also need
TRUETOKEN_DATA, and `llama-server` on the path or in LLAMA_SERVER. Those on SGLang need the environment that
.ci/run installs for it, or another in SGLANG_VENV. Those of pages need Chromium, on the path or in CHROMIUM.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import openai
import pytest
from playwright.sync_api import sync_playwright
from sglang_server import Sglang

pytest.register_assert_rewrite("standin_tasks")

ROOT = Path(__file__).parents[1]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
TRUETOKEN = os.environ.get("TRUETOKEN_BIN", TARGET / "debug" / "truetoken")
LLAMA_SERVER = os.environ.get("LLAMA_SERVER", "llama-server")
CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium")
SGLANG_VENV = Path(os.environ.get("SGLANG_VENV", ROOT / ".ci" / "tools" / "sglang"))

# Both servers log this once they have a port. A first start may download a model.
LISTENING = re.compile(r"listening on (http://127\.0\.0\.1:\d+)\s")
START_SECONDS = 600


@contextmanager
def running(command, log):
    """Runs a server on a free port, and gives its URL."""
    env = {name: value for name, value in os.environ.items() if not re.match("TRUETOKEN_.*KEY", name)}
    with log.open("w") as output:
        server = subprocess.Popen([*command, "--port", "0"], stdout=output, stderr=output, env=env)
    try:
        deadline = time.monotonic() + START_SECONDS
        while not (found := LISTENING.search(log.read_text(errors="replace"))):
            if server.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"{command[0]} did not start:\n{log.read_text(errors='replace')}")
            time.sleep(0.1)
        yield found[1]
    finally:
        server.kill()
        server.wait()


def client(url):
    # The SDK's own retries would hide the failures that these tests count.
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=300)


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    """Starts `truetoken serve` with the given flags, and gives a client for it."""
    with ExitStack() as servers:

        def start(*flags):
            log = tmp_path_factory.mktemp("serve") / "log"
            return client(servers.enter_context(running([TRUETOKEN, "serve", *flags], log)))

        yield start


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture(scope="session")
def data():
    if "TRUETOKEN_DATA" not in os.environ:
        pytest.skip("needs TRUETOKEN_DATA")
    return Path(os.environ["TRUETOKEN_DATA"]).resolve()


@pytest.fixture(scope="session")
def standin(data, tmp_path_factory):
    """The folder of a tiny model with Kimi K2.5's vocabulary and template, trained to call tools."""
    folder = tmp_path_factory.mktemp("standin")
    with tarfile.open(data / "standin-k25.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "standin-k25"


@pytest.fixture(scope="session")
def llama_command(data, standin):
    gguf = standin.with_name("standin-k25.gguf")
    subprocess.run([sys.executable, data.parent / "tools" / "to_gguf.py", standin, gguf], check=True)
    flags = "--host 127.0.0.1 --alias kimi-k2.5-standin -c 8192 -np 4 --threads 1 --offline --no-ui"
    return [LLAMA_SERVER, "-m", gguf, *flags.split()]


@pytest.fixture(scope="session")
def llama_cpp(llama_command, standin):
    """The URL of llama.cpp serving the stand-in."""
    with running(llama_command, standin.with_name("llama.log")) as url:
        yield url


@pytest.fixture(scope="session")
def leaking_llama_cpp(llama_command, standin):
    """The same with its parsers off, so that reasoning and calls land in `content`, markers and all."""
    command = [*llama_command, "--skip-chat-parsing", "--special"]
    with running(command, standin.with_name("leaking.log")) as url:
        yield url


@pytest.fixture(scope="session")
def direct(llama_cpp):
    """A client for llama.cpp itself."""
    return client(llama_cpp)


@pytest.fixture(scope="session")
def sglang_servers(data, standin, tmp_path_factory):
    """Two SGLang servers with the stand-in. Each takes over a minute to start, so they start together."""
    if not SGLANG_VENV.is_dir():
        pytest.skip("needs SGLang, which .ci/run installs on x86-64 Linux")
    launcher = [data.parent / "tools" / "sglang-cpu" / "serve", SGLANG_VENV]
    flags = {
        "parsers": ["--reasoning-parser", "kimi_k2", "--tool-call-parser", "kimi_k2"],
        "bare": [
            "--incremental-streaming-output",
            "--max-total-tokens=4096",
            "--preferred-sampling-params",
            json.dumps({"temperature": 0.6, "top_p": 0.95, "top_k": 3}),
        ],
    }
    with ExitStack() as running_servers:
        servers = {}
        for name in flags:
            # Each has a folder of its own, which a test may hide from the gateway.
            folder = shutil.copytree(standin, tmp_path_factory.mktemp("sglang") / "weights")
            servers[name] = running_servers.enter_context(Sglang(launcher, folder, flags[name]))
        for server in servers.values():
            server.wait_until_healthy(START_SECONDS)
        yield servers


@pytest.fixture(scope="session")
def sglang(sglang_servers):
    """SGLang with Kimi's parsers."""
    return sglang_servers["parsers"]


@pytest.fixture(scope="session")
def bare_sglang(sglang_servers):
    """SGLang without parsers, with its own sampling defaults, and a KV pool of half its context."""
    return sglang_servers["bare"]
