import re

import yaml

from tests.deploy.conftest import DEPLOY, ROOT, run
from tests.test_docs import anchors

FOLDER = DEPLOY / "prometheus"
GROUPS = yaml.safe_load((FOLDER / "rules.yml").read_text())["groups"]
ALERTS = [rule for group in GROUPS for rule in group["rules"] if "alert" in rule]


def test_promtool_accepts_the_rules_and_every_alert_has_a_firing_case():
    run("promtool", "check", "config", FOLDER / "prometheus.yml")
    run("promtool", "test", "rules", FOLDER / "rules.test.yml")
    fired = re.findall(r'alertname="(\w+)"', (FOLDER / "rules.test.yml").read_text())
    assert set(fired) == {alert["alert"] for alert in ALERTS}


def test_every_alert_links_to_a_runbook_that_names_it():
    for alert in ALERTS:
        path, anchor = alert["annotations"]["runbook_url"].split("#")
        assert anchor in anchors(ROOT / path)
        assert f"`{alert['alert']}`" in (ROOT / path).read_text()
