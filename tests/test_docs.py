"""The manual agrees with the code and with itself."""

import re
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
