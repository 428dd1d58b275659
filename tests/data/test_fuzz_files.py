"""Any file gives rows or an error that names it, and what a library wrote reads back."""

import json

import openpyxl
import pytest
from hypothesis import strategies as st

from tests.data.test_files import read, saved, table
from tests.fuzzing import fuzz
from treadle import InputError
from treadle.data import objects


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def is_read_or_refused(name):
    try:
        assert all(isinstance(prompt, str) for prompt, _ in read(name))
    except InputError as error:
        assert name in str(error)


WORDS = ["question", "answer", "answers", "messages", "data", "columns", "Total", "---", "1,250", "=A1", "['a' 'b']"]
PIECES = [
    *map(str.encode, [*WORDS, *",;|\t \"'\\\n\r{}[]:#1\0", '{"question":', '{"data":[', "```"]),
    b"\xe9",
    b"\xff\xfe",
]
STARTS = [b"", b"question\n", b"question,answers\n", b"prompt;answer\nq;", b"messages\tlabel\n", b'{"question": "q"}\n']
noise = st.lists(st.sampled_from(PIECES), max_size=30).map(b"".join)


@fuzz(st.sampled_from(STARTS), noise, st.sampled_from(["d.csv", "d.tsv", "d.json", "d.txt"]), quick=300)
def test_any_bytes(start, rest, name):
    is_read_or_refused(saved(start + rest, name))


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(WORDS)
keys = st.sampled_from([*WORDS[:6], "role", "content", "0"])
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3))


@fuzz(st.dictionaries(keys, values, max_size=3))
def test_any_object(value):
    is_read_or_refused(saved(json.dumps(value), "d.json"))


@fuzz(st.lists(st.lists(scalars | st.dates(), max_size=3), max_size=4), quick=20)
def test_any_sheet(rows):
    book = openpyxl.Workbook()
    list(map(book.active.append, rows))
    book.save("d.xlsx")
    is_read_or_refused("d.xlsx")


cell = st.text('ab ,;"\n\té|\\', min_size=1).map(lambda text: f"<{text}>") | st.sampled_from(
    ["input", "output", "text"]
)
pairs = st.lists(st.tuples(cell, cell), min_size=1, max_size=4)


@fuzz(pairs, st.sampled_from(",;\t|"))
def test_any_table_reads_back(rows, separator):
    assert read(saved(table(separator, rows=rows))) == rows


def test_spaces_after_a_quotation_mark_stay_only_inside_a_cell():
    text = 'question,answer\n"Say ""hi"" \nnow","hi" \n5" nail,"yes" \n'
    assert read(saved(text)) == [('Say "hi" \nnow', "hi"), ('5" nail', "yes")]


@fuzz(pairs, st.integers(1, 50), st.sampled_from([None, 1]), st.booleans())
def test_json_reads_back_wherever_a_block_ends(rows, block, indent, wrapped):
    listed = [{"question": question, "answer": answer, "n": [-1.5e-9, None]} for question, answer in rows]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(objects, "_BLOCK", block)
        text = json.dumps({"data": listed} if wrapped else listed, indent=indent)
        assert read(saved(f"// A comment.\n{text}", "d.json")) == rows
