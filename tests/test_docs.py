import re
import runpy
from pathlib import Path

import pytest
import yaml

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


def test_each_symptom_quotes_a_real_message():
    source = "".join(path.read_text() for path in ROOT.glob("src/treadle/**/*.py"))
    source = re.sub(r'"\n\s*f?"', "", source)  # A message can go on in the next line.
    quoted = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert quoted and [text for text in quoted if text not in source] == []


def test_the_table_of_recipes_agrees_with_their_files():
    rows = re.findall(r"\((\S+/recipes/\S+)\) \| `(.*)` \|", (ROOT / "docs/algorithms.md").read_text())
    assert rows
    for name, settings in rows:
        assert yaml.safe_load((ROOT / "docs" / name).read_text())["algorithm"] == yaml.safe_load(settings)


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
