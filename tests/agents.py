"""Runs real agents, from their makers' packages, with the settings that docs/clients.md gives for them.

Each has a scratch home folder, its telemetry and updates off, and a proxy that refuses all other hosts.
"""

import json
import os
import re
import socket
import subprocess

from conftest import ROOT

PROGRAMS = ROOT / "tests" / "node" / "node_modules" / ".bin"


class Desk:
    """Where an agent runs."""

    def __init__(self, folder, gateway):
        self.gateway = gateway
        self.home = folder / "home"
        self.work = folder / "work"
        self.home.mkdir(parents=True)
        self.work.mkdir()

    def settings(self, agent):
        """The first code block under the agent's heading, pointed at our gateway."""
        manual = (ROOT / "docs" / "clients.md").read_text()
        block = re.search(rf"^## {agent}\n.*?^```\w+\n(.*?)^```", manual, re.MULTILINE | re.DOTALL)[1]
        return block.replace("127.0.0.1:8080", self.gateway.base_url.netloc.decode())

    def run(self, program, arguments, variables):
        # A port that is ours, and that nothing listens on.
        with socket.socket() as dead_end:
            dead_end.bind(("127.0.0.1", 0))
            proxy = f"http://127.0.0.1:{dead_end.getsockname()[1]}"
            env = {
                "PATH": os.environ["PATH"],
                "HOME": str(self.home),
                "HTTP_PROXY": proxy,
                "HTTPS_PROXY": proxy,
                "NO_PROXY": "127.0.0.1",
                **variables,
            }
            done = subprocess.run(
                [PROGRAMS / program, *arguments],
                cwd=self.work,
                env=env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=300,
            )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def claude_code(self, *arguments, **variables):
        documented = dict(re.findall(r"^export (\w+)=(\S+)", self.settings("Claude Code"), re.MULTILINE))
        quiet = {"DISABLE_TELEMETRY": "1", "DISABLE_AUTOUPDATER": "1"}
        return self.run("claude", ["--print", *arguments], documented | quiet | variables)

    def claude_code_events(self, task, **variables):
        lines = self.claude_code(task, "--output-format", "stream-json", "--verbose", **variables)
        return [json.loads(line) for line in lines.splitlines()]

    def codex(self, *arguments):
        switches = [
            "check_for_update_on_startup",
            "analytics.enabled",
            "feedback.enabled",
            "features.plugins",
        ]
        quiet = "".join(f"{switch} = false\n" for switch in switches)
        (self.home / ".codex").mkdir()
        (self.home / ".codex" / "config.toml").write_text(quiet + self.settings("Codex"))
        return self.run("codex", ["exec", "--skip-git-repo-check", *arguments], {})

    def opencode(self, *arguments):
        config = json.loads(self.settings("opencode")) | {"share": "disabled"}
        (self.work / "opencode.json").write_text(json.dumps(config))
        switches = ["AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD"]
        quiet = {f"OPENCODE_DISABLE_{switch}": "1" for switch in switches}
        return self.run("opencode", ["run", "--title", "Test", *arguments], quiet)
