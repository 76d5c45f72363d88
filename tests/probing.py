"""Runs `truetoken probe`."""

import json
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
