"""Each format, as people and programs save it, must read like the clean file."""

import csv
import gzip
import io
import json
from pathlib import Path

import datasets
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from treadle import InputError
from treadle.config.data import DataConfig
from treadle.data import objects, survey
from treadle.data.rows import Rows
from treadle.data.sources import HELD_OUT, TRAINING, read_hub

PAIRS = [('Say "é", twice; then\nstop', "007"), ("2 + 3?", "5"), ("Café – naïve?", "oui")]  # noqa: RUF001
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
FRAME = pd.DataFrame(ROWS)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(*sources, splits=TRAINING, **options):
    data = DataConfig(train=sources, **options)
    return [(it.messages[-1]["content"], it.answer) for it in survey.understood(Rows(sources, data, splits), data)]


def saved(content, name="d.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def table(separator=",", header=("question", "answer"), rows=PAIRS, **options):
    csv.writer(text := io.StringIO(), delimiter=separator, **options).writerows([header, *rows])
    return text.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
@pytest.mark.parametrize("separator", ",;\t|")
def test_separators_and_encodings(separator, encoding):
    assert read(saved(table(separator).encode(encoding))) == PAIRS


WESTERN = ["café", "½", "€5", "“so”", "°C", "x²", "2+2", "{}[];"]
ANY = [*WESTERN, "日本語", "Привет", "😀😀", "∑∫√≤≥", "│─┼", "coding: latin-1"]


@pytest.mark.parametrize(("encoding", "words"), [("utf-8", ANY), ("utf-16", ANY), ("cp1252", WESTERN)])
@given(st.data())
def test_symbols_are_no_reason_to_misread_a_file(encoding, words, data):
    cells = data.draw(st.lists(st.lists(st.sampled_from(words), min_size=1).map(" ".join), min_size=1, max_size=4))
    assert read(saved(table(rows=[(cell, "1") for cell in cells]).encode(encoding))) == [(cell, "1") for cell in cells]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252", "gbk"])
@pytest.mark.parametrize("plain_rows", range(0, 40, 7))
def test_a_large_file_is_judged_by_its_first_accents_and_a_guess_is_named(encoding, plain_rows, monkeypatch, caplog):
    monkeypatch.setattr("treadle.system.files._BLOCK", 64)
    rows = [("plain", "1")] * plain_rows + [("é à è é à", "2")] * 20
    assert read(saved(table(rows=rows).encode(encoding)), encoding="gbk" if encoding == "gbk" else None) == rows
    assert ("read as Windows-1252" in caplog.text) == (encoding == "cp1252")


@pytest.mark.parametrize(
    "text",
    [
        table(header=(" Question ", "ANSWER")),
        table(quoting=csv.QUOTE_ALL, lineterminator="\r"),
        "sep=;\n" + table(";"),
        "Questions, and answers, of May\n\n,\n" + table() + "\n,\n\nExported on Monday\n",
        "Question\n" + table(),
        "```csv\n" + table() + "Total,12\n```",
        table(rows=PAIRS[:1]) + "\ufeff" + table(rows=PAIRS[1:]),
        table(header=("", "question", "answer", ""), rows=[(n, *pair, "") for n, pair in enumerate(PAIRS)]),
        table().replace(",007", ',"=""007"""').replace("?,5", "? , 5 "),
    ],
)
def test_tables_as_people_leave_them(text):
    assert read(saved(text)) == PAIRS


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(ROWS),
        f"```json\n// These came from a chat window.\n{json.dumps(ROWS)}\n```",
        json.dumps(ROWS, indent=2, ensure_ascii=False),
        "".join(json.dumps(row, indent=1) + ",\r\n" for row in ROWS),
        json.dumps({"version": 1, "data": ROWS}),
        json.dumps(FRAME.to_dict("list")),
        *(FRAME.to_json(orient=orient) for orient in ("columns", "split", "table")),
    ],
)
@pytest.mark.parametrize("block", [7, 1 << 20])
def test_json_of_any_shape(text, block, monkeypatch):
    monkeypatch.setattr(objects, "_BLOCK", block)
    assert read(saved(text, "d.json")) == read(saved(gzip.compress(text.encode()), "d.jsonl.gz")) == PAIRS


@pytest.mark.parametrize("kind", ["parquet", "feather", "excel"])
def test_binary_files_are_known_by_their_content(kind):
    getattr(FRAME, f"to_{kind}")(buffer := io.BytesIO())
    assert read(saved(buffer.getvalue(), "wrong.csv")) == PAIRS
    with pytest.raises(InputError, match=r"cut\.csv: this"):
        read(saved(buffer.getvalue()[:-40], "cut.csv"))


def test_nested_columns_survive_a_table():
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "no leak"}]
    pd.DataFrame([{"prompt": messages, "reward_model": {"ground_truth": "[1, 2]"}}]).to_parquet("d.parquet")
    pd.read_parquet("d.parquet").to_csv("d.csv")
    assert read("d.parquet") == read("d.csv") == [("q", "[1, 2]")]


def test_a_workbooks_sheets():
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    for title, rows in {"May": [["Sums"], [], ["Question", "Answer"], [12, 3.0], ["b", 0.5]]}.items():
        list(map(book.create_sheet(title).append, rows))
    book.save("d.xlsx")
    assert read("d.xlsx") == [("12", "3"), ("b", "0.5")]
    list(map(book.create_sheet("June").append, [["prompt"], ["c"]]))
    book.save("d.xlsx")
    assert read("d.xlsx:June") == [("c", None)]
    with pytest.raises(InputError, match=r"the sheets May, June all hold prompts. Name one: d.xlsx:May"):
        read("d.xlsx")


def test_plain_text_and_unquoted_tabs():
    assert read(saved("One, two\n\nThree\n", "d.txt")) == [("One, two", None), ("Three", None)]
    assert read(saved('question\tanswer\n"Hi", she said\t1\n', "d.tsv")) == [('"Hi", she said', "1")]


@pytest.mark.parametrize(
    ("content", "message", "setting", "result"),
    [
        ("question;answer\nq;1,250\n", "d.csv:2: the answer 1,250 could be", {"decimal": "comma"}, ("q", "1.250")),
        ("question;answer\nq;1,250\n", "Set data.decimal", {"decimal": "point"}, ("q", "1,250")),
        ("question\n丂\n".encode("gbk"), "d.csv: this is not UTF-8", {"encoding": "gbk"}, ("丂", None)),
        ("Title\nfrage,x\nq,1\n", "name it in data.columns.prompt", {"columns": {"prompt": "Frage"}}, ("q", None)),
    ],
)
def test_an_ambiguous_file_names_the_setting_that_resolves_it(content, message, setting, result):
    with pytest.raises(InputError, match=message):
        read(saved(content))
    assert read("d.csv", **setting) == [result]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("question,answer\na,1\nb, c,2\n", "d.csv:3: this row has 3 cells, and the header has 2"),
        ('question,answer\n"a,1\nb,2\n', "d.csv:2: this row's quotation marks do not pair up"),
        ("question,Answer,answer\na,1,2\n", "two columns are called `answer`"),
        ("question,answer\na,#DIV/0!\n", "d.csv:2: the answer is #DIV/0!"),
        ("question,answer\n,1\n", "d.csv:2: this row's prompt is empty"),
        ("question,answer\n", "d.csv: this file has no rows"),
        (b"\xd0\xcf\x11\xe0", "Save it as xlsx"),
        (json.dumps({"train": ROWS, "test": ROWS}), "it has rows under each of train, test"),
    ],
)
def test_refusals(content, message):
    with pytest.raises(InputError, match=message):
        read(saved(content))


def test_a_row_past_the_limit(monkeypatch):
    monkeypatch.setattr(objects, "_BLOCK", 16)
    monkeypatch.setattr(objects, "MAX_ROW", 100)
    with pytest.raises(InputError, match=r"d.jsonl:2: this row is longer than the limit of 100"):
        read(saved('{"question": 1}\n{"question": "%s"}' % ("x" * 1000), "d.jsonl"))


def test_sources_are_sliced_sampled_and_joined():
    tiny.write_rows(Path("a.jsonl"), [{"question": n} for n in range(10)])
    tiny.write_rows(Path("b#2.jsonl"), [{"question": "b"}])

    def numbers(*sources, **options):
        return [prompt for prompt, _ in read(*sources, **options)]

    assert numbers("a.jsonl@[7:-1]", "b#2.jsonl", "b*.jsonl#2") == ["7", "8", "b", "b", "b"]
    assert len(set(four := numbers("a.jsonl#4"))) == 4 and four == numbers("a.jsonl#4") != numbers("a.jsonl#4", seed=1)
    assert sorted(numbers("a.jsonl#24")) == sorted(numbers("a.jsonl") * 2 + four)
    with pytest.raises(InputError, match=r"data/a.jsonl: there is no such file"):
        read("data/a.jsonl#4")


def test_a_folder_keeps_its_splits_apart():
    parts = {"train": datasets.Dataset.from_list(ROWS[:2]), "test": datasets.Dataset.from_list(ROWS[2:])}
    datasets.DatasetDict(parts).save_to_disk("saved")
    assert (read("saved"), read("saved", splits=HELD_OUT), read("saved:test")) == (PAIRS[:2], PAIRS[2:], PAIRS[2:])
    Path("loose").mkdir()
    (
        saved(table(rows=PAIRS[:1]), "loose/a.csv"),
        saved(json.dumps(ROWS[1:]), "loose/b.json"),
        saved("?", "loose/.b.json"),
    )
    assert read("loose") == PAIRS
    Path("loose/a.csv").rename("loose/train.csv")
    with pytest.raises(InputError, match="none of its files is named for the validation split"):
        read("loose", splits=HELD_OUT)


def test_a_repository_as_the_hub_would_serve_it(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    Path("repository").mkdir()
    FRAME.to_parquet("repository/test.parquet")
    assert [row for _, row in read_hub("./repository", None, HELD_OUT)] == ROWS
    with pytest.raises(InputError, match="has no train split, only test"):
        list(read_hub("./repository", None, TRAINING))
    with pytest.raises(InputError, match="nobody/nothing is not a file, a folder or a data set that the hub serves"):
        read("hf::nobody/nothing:main#5")


cell = st.text('ab ,;"\n\té|', min_size=1).map(lambda text: f"<{text}>")


@given(st.lists(st.tuples(cell, cell), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_any_table_reads_back(rows, separator):
    assert read(saved(table(separator, rows=rows))) == rows


pieces = [b"question", b"answer", b",", b";", b'"', b"\n", b"\r", b"{", b"}", b"[", b"]", b":", b"1", b"\xe9", b"\0"]


@given(st.lists(st.sampled_from(pieces)).map(b"".join), st.sampled_from(["d.csv", "d.json", "d.txt"]))
def test_any_bytes_are_read_or_refused(content, name):
    try:
        assert all(prompt.strip() for prompt, _ in read(saved(content, name)))
    except InputError as error:
        assert name in str(error)
