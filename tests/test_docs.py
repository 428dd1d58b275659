import re
import runpy
from pathlib import Path

import pytest

from treadle.config import load_config

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_config_reference_is_current():
    assert (ROOT / "docs/config.md").read_text() == runpy.run_path(ROOT / "docs/make_reference.py")["page"](), (
        "make docs"
    )


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/**/*.yaml")), ids=lambda path: path.name)
def test_example_configs_are_valid(path):
    assert load_config(path).output_dir.startswith("runs/")


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_architecture_names_only_files_that_exist():
    names = set(re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text()))
    paths = [f"{path}{'/' * path.is_dir()}" for path in ROOT.glob("src/treadle/**/*")]
    assert [name for name in names if not any(path.endswith(f"/{name}") for path in [*paths, "/src/treadle/"])] == []
