"""Rules of the architecture that the linters cannot state."""

import ast
import re
from collections import Counter

from tests.conftest import ROOT

PACKAGE = ROOT / "src/treadle"


def nodes(*folders):
    for folder in folders:
        for path in sorted((PACKAGE / folder).rglob("*.py")):
            yield from ((path.relative_to(PACKAGE), node) for node in ast.walk(ast.parse(path.read_text())))


def test_no_two_classes_share_a_name():
    names = Counter(node.name for _, node in nodes("") if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_runtime_the_sync_and_the_planner_name_no_role():
    constants = [
        (path, node) for path, node in nodes("runtime", "weight_sync", "launch/plan") if hasattr(node, "value")
    ]
    names = ("train", "rollout", "teacher", "reference", "critic")
    assert [f"{path}:{node.lineno}" for path, node in constants if node.value in names] == []


def test_below_launch_only_algorithms_see_the_whole_config():
    users = {
        path.as_posix()
        for path, node in nodes("")
        if isinstance(node, ast.Name) and node.id in ("Config", "Schema", "load_config")
        if path.parts[0] not in ("cli", "doctor", "launch", "config")
    }
    assert users == {"algorithms/base.py", "algorithms/registry.py"}


def test_a_possessive_group_is_made_by_compat_since_early_pythons_match_it_wrongly():
    texts = [(path, node.value) for path, node in nodes("") if isinstance(getattr(node, "value", None), str)]
    repeated = re.compile(r"^[*+?]\+|(?<!\\)\)(?:[*+?]|\{[\d,]+\})\+")
    assert {path.as_posix() for path, text in texts if repeated.search(text)} == {"compat/regex.py"}
