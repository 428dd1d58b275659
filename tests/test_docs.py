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


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
