"""The alert rules and the dashboard, on a real Prometheus."""

import json
import re
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest
import requests
import yaml

from tests.support.prompts import LOOPING
from tests.support.servers import free_port

pytestmark = [
    pytest.mark.xdist_group("serving"),
    pytest.mark.skipif(not shutil.which("promtool"), reason="needs Debian's package `prometheus`"),
]
FOLDER = Path(__file__).parents[3] / "monitoring"


def test_promtool_accepts_the_rules_and_each_fires_only_where_it_should():
    subprocess.run(["promtool", "check", "rules", FOLDER / "alerts.yml"], check=True)
    cases = Path(__file__).with_name("alert_cases.yml")
    subprocess.run(["promtool", "test", "rules", cases], check=True)
    assert all(f"{rule['alert']}" in cases.read_text() for rule in rules())


def rules():
    return yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]


def dashboard_queries():
    for panel in json.loads((FOLDER / "dashboard.json").read_text())["panels"]:
        for target in panel["targets"]:
            query = target["expr"].replace("$__rate_interval", "1m")
            yield query.replace("$model", "m").replace("$instance", ".*")


def test_each_query_returns_data_from_a_real_server(server, tmp_path):
    job = {"job_name": "vllm", "static_configs": [{"targets": [server.url.partition("//")[2]]}]}
    config = {"global": {"scrape_interval": "500ms"}, "scrape_configs": [job]}
    (tmp_path / "config.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = [f"--web.listen-address={address}", "--config.file=config.yml", "--storage.tsdb.path=."]

    def has_data(query):
        with suppress(requests.RequestException, KeyError):
            answer = requests.get(f"http://{address}/api/v1/query", {"query": query}, timeout=9)
            values = [each["value"][1] for each in answer.json()["data"]["result"]]
            return values and "NaN" not in values

    # The alerts' own tests make their series up, so their names are checked here.
    series = re.findall(
        r"\w+:\w+(?:\{(?:position|reason)[^}]*\})?", str([r["expr"] for r in rules()])
    )
    waiting, deadline = {*dashboard_queries(), *series}, time.monotonic() + 90
    assert len(waiting) > 20
    with subprocess.Popen(["prometheus", *flags], cwd=tmp_path) as prometheus:
        try:
            while waiting and time.monotonic() < deadline:
                server.post("/v1/completions", LOOPING)
                waiting = {query for query in waiting if not has_data(query)}
            assert not waiting and not has_data("ascend_spec:no_such_metric")
        finally:
            prometheus.kill()
