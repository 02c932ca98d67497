import re
import subprocess

import pytest
import yaml

from backstop_sandbox import tools
from docs import generate
from tests.support.project import ROOT


def test_generated_tables_are_current():
    assert [page.name for page, text in generate.pages().items() if page.read_text() != text] == [], "run 'make docs'"
    used = {match[2] for text in generate.pages().values() for match in generate.BLOCK.finditer(text)}
    assert used == generate.tables().keys()


PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def links(page):
    found = (link.partition("#") for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()))
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in found]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_a_file_and_a_heading(page):
    assert [
        (to, anchor) for to, anchor in links(page) if not to.exists() or (anchor and anchor not in anchors(to))
    ] == []


def test_the_readme_lists_every_page():
    assert set(PAGES) - {to for to, _ in links(ROOT / "README.md")} == {ROOT / "README.md"}


@pytest.mark.long
@pytest.mark.parametrize(
    ("labels", "receivers"),
    [
        (["namespace=vision", "severity=warning"], "vision"),
        (["namespace=vision", "severity=critical"], "vision,platform"),
        (["namespace=speech", "severity=warning"], "platform"),
    ],
)
async def test_alertmanager_routes_a_jobs_alert_as_the_example_says(tmp_path, labels, receivers):
    [example] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / "operate" / "monitoring.md").read_text(), re.S)
    (tmp_path / "config.yaml").write_text(example)
    command = [await tools.build(tools.AMTOOL) / "amtool", "config", "routes", "test"]
    command += [f"--config.file={tmp_path}/config.yaml", "alertname=GpuBackstopJobStalled", *labels]
    assert subprocess.run(command, capture_output=True, text=True, env={}, check=True).stdout.strip() == receivers


def test_the_architecture_names_files_that_exist_and_every_file_of_a_recovery():
    named = set(
        re.findall(
            r"`([\w/]+\.py)`", (ROOT / "docs" / "internals" / "architecture.md").read_text().replace("K/", "kueue/")
        )
    )
    files = [path for path in ROOT.glob("*/backstop_*/**/*.py") if path.name != "__init__.py"]
    assert [name for name in sorted(named) if not any(path.match(name) for path in files)] == []
    deciding = [path for path in files if path.parent.name == "recovery"]
    assert [path.name for path in deciding if not any(path.match(name) for name in named)] == []


def test_the_version_is_the_charts(cli):
    chart = yaml.safe_load((ROOT / "deploy" / "helm" / "Chart.yaml").read_text())
    assert cli("--version").stdout.strip() == chart["appVersion"]
