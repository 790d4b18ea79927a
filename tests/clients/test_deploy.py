"""The dashboard's, the alerts' and the autoscaler's queries, in a real Prometheus that scrapes a server under load."""

import json
import math
import re
import subprocess
import time
import urllib.parse
import urllib.request
from pathlib import Path

import yaml
from conftest import BINARY
from fleet_harness import free_port

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"


def queries() -> list[str]:
    panels = json.loads((DEPLOY / "grafana/dashboards/verirow.json").read_text())["panels"]
    found = [
        target["expr"].replace("$__rate_interval", "10m") for panel in panels for target in panel.get("targets", [])
    ]
    rules = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
    # Without its comparison, an alert's query has a value on a healthy server too.
    found += [re.sub(r" (>|==) [\d.]+$", "", rule["expr"].strip()) for rule in rules]
    scaler = yaml.safe_load((DEPLOY / "kubernetes/autoscaling.yaml").read_text())
    return [*found, scaler["spec"]["triggers"][0]["metadata"]["query"]]


def has_data(address: str, query: str) -> bool:
    try:
        with urllib.request.urlopen(
            f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
        ) as reply:
            return any(math.isfinite(float(series["value"][1])) for series in json.load(reply)["data"]["result"])
    except OSError:
        return False


def without_data(address: str, wanted: list[str]) -> list[str]:
    deadline = time.monotonic() + 60
    while (wanted := [query for query in wanted if not has_data(address, query)]) and time.monotonic() < deadline:
        time.sleep(0.5)
    return wanted


def test_alerts_fire_when_they_should() -> None:
    for arguments in (["check", "config", "prometheus.yml"], ["test", "rules", "alerts_test.yml"]):
        subprocess.run(["promtool", *arguments], cwd=DEPLOY / "prometheus", check=True)


def test_every_query_returns_data(drafting_url: str, tmp_path: Path) -> None:
    config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
    config["global"]["scrape_interval"] = "1s"
    config["rule_files"] = []
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [drafting_url.removeprefix("http://")]
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with subprocess.Popen(["prometheus", *flags], cwd=tmp_path) as prometheus:
        try:
            assert not without_data(address, ["up == 1"])
            subprocess.run(
                [f"{BINARY}-loadtest", "run", "mixed", "--url", drafting_url, "--requests", "8", "--seed", "2"],
                check=True,
            )
            assert not without_data(address, queries())
            assert not has_data(address, "rate(verirow_no_such_total[10m])")
        finally:
            prometheus.kill()
