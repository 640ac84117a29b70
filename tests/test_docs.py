"""The manual agrees with the code and with itself."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from gpusleuth.cli.main import COMMANDS
from gpusleuth.config import Config
from gpusleuth.config_page import as_page

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_the_configuration_page_is_current():
    assert (ROOT / "docs/configuration.md").read_text() == as_page(), "run `make docs`"


def test_the_readme_names_every_command_and_page():
    readme = (ROOT / "README.md").read_text()
    assert [name for name in COMMANDS if not re.search(rf"`{name}\b", readme)] == []
    assert [page for page in ROOT.glob("docs/*.md") if f"(docs/{page.name}" not in readme] == []


@each_page
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_examples_of_configuration_are_valid():
    blocks = [b for page in PAGES for b in re.findall(r"(?s)```yaml\n(.*?)```", page.read_text())]
    examples = [yaml.safe_load(block) for block in blocks if not block.startswith("# values")]
    ours = [
        each
        for each in examples
        if isinstance(each, dict) and set(each) <= set(Config.model_fields)
    ]
    assert len(list(map(Config.model_validate, ours))) > 5


def test_getting_started_ends_in_a_rehearsed_drain(start_gpusleuth, tmp_path):
    demo = start_gpusleuth("demo", "--stay")
    demo.wait_for_output("YOUR_FOLDER", 180)
    *_, setting_up, breaking = re.findall(
        r"(?s)```sh\n(.*?)```", (ROOT / "docs/getting-started.md").read_text()
    )
    script = setting_up.replace("127.0.0.1:PORT", demo.stderr.split()[-2]) + breaking
    waiting = (
        "timeout 120 sh -c 'until gpusleuth sql \"FROM actions\" | grep -q .; do sleep 2; done'"
    )
    (tmp_path / ".venv").symlink_to(sys.prefix)
    ending = "trap 'kill %1 %2; wait' EXIT\n"
    shell = ["bash", "-c", ending + script.replace("sleep 30", waiting)]
    done = subprocess.run(shell, cwd=tmp_path, capture_output=True, text=True)
    demo.stop()
    assert "CRITICAL gpu_off_bus" in done.stdout, done.stderr
    assert re.search(r"drain +dry_run +gpu-017", done.stdout)
