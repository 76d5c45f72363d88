"""Runs `truetoken probe`."""

import json
import re
import subprocess

from conftest import TRUETOKEN


def probe(*arguments):
    """The JSON report, whose verdict must agree with the exit code."""
    done = subprocess.run([TRUETOKEN, "probe", *arguments, "--json"], capture_output=True, text=True)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert done.returncode == (0 if report["passed"] else 1)
    return report


def findings(report):
    return {finding["kind"]: finding for finding in report["findings"]}


def results(report):
    return {check["name"]: check["result"] for check in report["targets"][0]["checks"]}


def followed(command, fix):
    """A server's command line, changed as the first sentence of a fix says."""
    assert fix.startswith("Restart "), fix
    command = list(command)
    sentence = fix.split(". ")[0]
    for verb, flags in re.findall(r"\b(with|without|in place of any) (`[^`]+`(?: or `[^`]+`)*)", sentence):
        words = [word for quoted in re.findall("`([^`]+)`", flags) for word in quoted.split()]
        command = command + words if verb == "with" else [word for word in command if word not in words]
    return command
