"""The files in deploy/."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from conftest import TRUETOKEN

DEPLOY = Path(__file__).parents[1] / "deploy"


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_accepts_the_unit_and_rates_it_safe(tmp_path):
    unit, program = tmp_path / "truetoken.service", str(Path(TRUETOKEN).resolve())
    unit.write_text((DEPLOY / unit.name).read_text().replace("/usr/local/bin/truetoken", program))
    verified = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    # A misspelt setting is only a warning.
    assert verified.returncode == 0 and unit.name not in verified.stderr, verified.stderr
    rate = ["systemd-analyze", "security", "--offline=true", "--threshold=15", unit]
    subprocess.run(rate, stdout=subprocess.DEVNULL, check=True)


def test_the_example_settings_are_all_read():
    lines = (DEPLOY / "truetoken.env").read_text().splitlines()
    names = {line.partition("=")[0] for line in lines if line and not line.startswith("#")}
    documented = subprocess.check_output([TRUETOKEN, "serve", "--help"], text=True).replace("]", " ").split()
    assert names and names <= set(documented)


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_promtool_accepts_the_alerts_and_the_dashboards_queries(tmp_path):
    rules = [{"record": f"panel_{number}", "expr": query} for number, query in enumerate(dashboard_queries())]
    groups = [{"name": "panels", "rules": rules}]
    (tmp_path / "panels.yml").write_text(json.dumps({"groups": groups}))
    command = ["promtool", "check", "rules", DEPLOY / "alerts.yml", tmp_path / "panels.yml"]
    subprocess.run(command, check=True)


def test_the_alerts_and_the_dashboard_name_only_documented_metrics():
    queries = (DEPLOY / "alerts.yml").read_text() + " ".join(dashboard_queries())
    used = {name.removesuffix("_bucket") for name in re.findall(r"truetoken_\w+", queries)}
    documented = re.findall(r"`(truetoken_\w+)`", (DEPLOY.parent / "docs" / "operations.md").read_text())
    assert used and used <= set(documented)


def dashboard_queries():
    panels = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    return [query.replace("$__rate_interval", "5m") for query in queries]
