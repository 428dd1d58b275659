"""Any text of a config, and any override, gives a `Config` or an `InputError`."""

import contextlib
import itertools
import json
import typing

import pytest
from hypothesis import strategies as st
from pydantic import BaseModel

from tests.fuzzing import fuzz
from tests.test_release import parts_of
from treadle import Config, InputError
from treadle.config import load_config, swift
from treadle.config.serialize import as_yaml

BASE = "model: m\ndata: {train: t}\nrewards: [math]\n"
MINIMAL = {"model": "m", "data": {"train": "t"}, "rewards": ["math"]}
SWIFT = {"rlhf_type": "grpo", "model": "m", "dataset": "t", "reward_funcs": ["format"], "lr": 1e-6, "train_iters": 2}


def keys_of(section, prefix=""):
    for name, field in section.model_fields.items():
        yield prefix + name
        item = {tuple: "0.", dict: "x."}.get(typing.get_origin(field.annotation), "")
        for part in parts_of(field.annotation):
            if isinstance(part, type) and issubclass(part, BaseModel):
                yield from keys_of(part, f"{prefix}{name}.{item}")


TAGS = ["int", "float", "bool", "str", "null", "set", "omap", "pairs", "binary", "timestamp", "map", "seq", "merge"]
PIECES = [
    *"[]{},:-?|>'\"#.=~\n\t\0\xa0\u2028 01²٣",
    *("- ", ": ", "? ", "\n  ", "&a ", "*a ", "<<: ", "---\n", "...\n", "%YAML 1.1\n", "%YAML 1.9\n", "!x "),
    *(f"!!{tag} " for tag in TAGS),
    *("1e999", ".nan", "-1", "1_", "9" * 400, "no", "null", "auto", "x", "name", "data", r'"\ud83d"', r'"\U99999999"'),
]
soup = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
scalars = st.none() | st.booleans() | st.integers(-1, 9) | st.integers() | st.floats() | st.text(max_size=4)
data = st.recursive(
    scalars | st.sampled_from(PIECES),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["x", "name", "0"]), inner, max_size=2),
    max_leaves=4,
)
values = soup | data.map(json.dumps)
keys = st.sampled_from([*keys_of(Config), "data.template.x"])
tails = st.sampled_from(["", "", "", ".0", ".x", ".²", "."])
their_keys = st.sampled_from([*swift.account.DEFAULTS, *swift.account.ONLY, *swift.account.ROLES])


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "c.yaml"


def read(source, overrides=()):
    with contextlib.suppress(InputError):
        as_yaml(load_config(source, overrides))


@fuzz(st.lists(st.builds("{}{}={}".format, keys, tails, values) | soup, min_size=1, max_size=3))
def test_overrides(overrides):
    read(MINIMAL, overrides)


@fuzz(st.lists(st.builds("{}={}".format, their_keys, values), min_size=1, max_size=2))
def test_the_keys_of_ms_swift(overrides):
    read(SWIFT, overrides)


@fuzz(st.sampled_from(["", BASE, f"{BASE}seed: ", "model: m\nrewards: f1\ndata:\n train: t\n template:\n  x: "]), soup)
def test_text(file, start, rest):
    file.write_text(start + rest)
    read(file)


DOUBLING = ", ".join(["&a0 [1]", *(f"&a{n} [*a{m}, *a{m}]" for m, n in itertools.pairwise(range(60)))])


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (f"? [{DOUBLING}]\n: 1", [], "the key on line 4 is a list or a mapping"),
        (f"seed: [&s {'a' * 10_000}{', *s' * 300}]", [], "aliases spelt out, it is longer than"),
        (f"sampling: {{stop_ids: [{'x, ' * 120}]}}", [], "\nAnd 100 more.$"),
        (f"scorers: {json.dumps({f's{n}': 'm' for n in range(65)})}", [], "should have at most 64 items"),
        ("", ["data.template" + ".a" * 5000 + "=1"], "limit of 64"),
        ("", [f"rewards.{'1' * 5000}=1"], "of a list of 1"),
        ("", ["seed=1"] * 1001, "limit of 1,000"),
        ("", ["data.template={x: !!binary 1e99}"], "not valid YAML"),
        ("seed: !!binary 1e99", [], "line 4 has binary data"),
    ],
    ids=[
        "aliases in a key",
        "aliased text",
        "many errors",
        "many roles",
        "a deep key",
        "a long index",
        "overrides",
        "bytes in an override",
        "bytes",
    ],
)
def test_hostile_shapes_are_refused(file, text, overrides, message):
    file.write_text(BASE + text)
    with pytest.raises(InputError, match=message):
        load_config(file, overrides)
