import re

import yaml

from docs import generate
from tests.support.project import ROOT


def test_generated_tables_are_current():
    assert [page.name for page, text in generate.pages().items() if page.read_text() != text] == [], "run 'make docs'"
    used = {match[2] for text in generate.pages().values() for match in generate.BLOCK.finditer(text)}
    assert used == generate.tables().keys()


def test_links_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []


def test_the_architecture_names_files_that_exist_and_every_file_of_a_recovery():
    named = set(re.findall(r"`([\w/]+\.py)`", (ROOT / "docs" / "architecture.md").read_text().replace("K/", "kueue/")))
    files = [path for path in ROOT.glob("*/backstop_*/**/*.py") if path.name != "__init__.py"]
    assert [name for name in sorted(named) if not any(path.match(name) for path in files)] == []
    deciding = [path for path in files if path.parent.name == "recovery"]
    assert [path.name for path in deciding if not any(path.match(name) for name in named)] == []


def test_the_version_is_the_charts(cli):
    chart = yaml.safe_load((ROOT / "deploy" / "helm" / "Chart.yaml").read_text())
    assert cli("--version").stdout.strip() == chart["appVersion"]
