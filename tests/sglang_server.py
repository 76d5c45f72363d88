"""Real SGLang on a CPU."""

import socket
import subprocess
import time
from contextlib import contextmanager

import pytest
import requests

# A name that says nothing of the model's family.
MODEL = "house-model"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Sglang:
    def __init__(self, launcher, folder, flags):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.folder = folder
        self.log = folder.with_name("log")
        command = [*launcher, folder, str(port), "--served-model-name", MODEL, *flags]
        with self.log.open("w") as output:
            self.process = subprocess.Popen(command, stdout=output, stderr=output)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # SIGKILL would leave its scheduler and detokenizer running.
        self.process.terminate()
        self.process.wait(120)

    def wait_until_healthy(self, seconds):
        deadline = time.monotonic() + seconds
        while not self.is_healthy():
            if self.process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"SGLang did not start:\n{self.log.read_text(errors='replace')}")
            time.sleep(1)

    def is_healthy(self):
        """Whether it can generate, which its `/health` tries."""
        try:
            return requests.get(f"{self.url}/health", timeout=60).ok
        except requests.RequestException:
            return False

    @contextmanager
    def folder_hidden(self):
        """As when the server runs on another machine than the gateway."""
        elsewhere = self.folder.rename(self.folder.with_suffix(".hidden"))
        try:
            yield
        finally:
            elsewhere.rename(self.folder)
