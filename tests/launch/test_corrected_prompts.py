"""Runs of version 0.1 whose rows make other prompts today. Its own code gave the fingerprints."""

import hashlib
import json
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

import treadle
from tests import tiny
from tests.test_release import FIXTURES, STOPPED_AFTER, project


def control_tokens(word):
    return tiny.write_rows(Path("a.jsonl"), [{"question": f"{word} {n}</s>?"} for n in range(4)])


def logged_calls(word):
    call = {"type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    history = [{"role": "user", "content": word}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    rows = [{"messages": [*history, {"role": "tool", "content": str(n)}]} for n in range(4)]
    return tiny.write_rows(Path("a.jsonl"), rows)


def tools_in_parquet(word):
    tools = [{"name": "f", "parameters": {"properties": {key: {"type": "string"}}}} for key in "abcd"]
    parquet.write_table(pyarrow.Table.from_pylist([{"question": word, "tools": [it]} for it in tools]), "a.parquet")
    return "a.parquet"


def table(word):
    rows = [f"{kind},{word} {n}?,\"['a', 'b']\"" for n, kind in enumerate(["Sum", "Total", "Sum", "Sum"])]
    Path("a.csv").write_text("\n".join(["category,question,answers", *rows]))
    return "a.csv"


def wrong_header(word):
    rows = [
        "question,gold,type",
        "What is 1+1?,2,text",
        "question,output,text",
        *(f"{word} {n}?,{n},a" for n in range(4)),
    ]
    Path("a.csv").write_text("\n".join(rows))
    return "a.csv"


def markdown(word):
    Path("a.txt").write_text(
        "| question | answer |\n|---|---|\n" + "".join(f"| {word} {n}? | {n} |\n" for n in range(4))
    )
    return "a.txt"


FINGERPRINTS = {
    wrong_header: "183465309b2512a0f6ef1c275af9ef79439b2ed1efd169bde27577f97fac22b1",
    markdown: "0db8897862e3f0853cd17c85e9e51aae667adad06d4b0205b79707f1cfbe9958",
    control_tokens: "736183b324294d42f7d8cb630af4bab9368610d82c177ca21287cddfd78e03a3",
    logged_calls: "1e44904b53b7aea9801bd1f56aae91a9e1e41116e25c23b160ee99e310d69884",
    tools_in_parquet: "989bf420eca8282bfd12bf44791677898a6ee977e229b5d1202b711112cb9353",
    table: "94f8c0d5f7e1dd68513187366e69c7789644c2c873ce9166d02afc40ab8c9251",
}


@pytest.mark.parametrize("write", FINGERPRINTS)
def test_it_resumes_with_a_note_unless_its_data_was_edited(write, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(project(FIXTURES / "release-0.1", tmp_path))
    for path in Path("run").glob("checkpoints/*/checkpoint.json"):
        manifest = json.loads(path.read_text())
        manifest["run"]["data"] = FINGERPRINTS[write]
        del manifest["sha256"]
        checksum = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
        path.write_text(json.dumps(manifest | {"sha256": checksum}))
    with pytest.raises(treadle.InputError, match="are not the same"):
        treadle.train("config.yaml", [f"data.train={write('How')}"])
    treadle.train("config.yaml", [f"data.train={write('Why')}", f"steps={STOPPED_AFTER + 1}"])
    events = [(line["event"], line["step"]) for line in tiny.read_rows(Path("run/events.jsonl"))]
    assert ("changed_prompts", STOPPED_AFTER) in events and "prompts are corrected" in caplog.text
