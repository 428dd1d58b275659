"""Each format, as people and programs save it, must read like the clean file."""

import csv
import gzip
import io
import json
import re
import zipfile
from datetime import datetime
from pathlib import Path

import datasets
import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from treadle import InputError
from treadle.cli.data import data as show_data
from treadle.config.data import DataConfig, LegacyData
from treadle.data import objects, survey
from treadle.data.rows import Rows
from treadle.data.sources import HELD_OUT, TRAINING, read_hub
from treadle.system import progress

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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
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
        '"Sums\nof May"\n' + table(),
        "Name a problem, question, or idea.\n" + table(),
        "Query:,all\n" + table(header=("id", "question", "answer"), rows=[(1, *pair) for pair in PAIRS]),
        table(";", header=("question", "answer", "Notes, if any.")),
        "Answer key\nOf May\n" + table(";"),
        "Input,,Output\n" + table(header=("id", "question", "answer"), rows=[(1, *pair) for pair in PAIRS]),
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


def test_a_date_is_read_without_midnight():
    rows = [["a", datetime(2024, 3, 14)], ["b", datetime(2024, 3, 14, 9, 30)]]
    assert read(workbook(["question", "answer"], *rows)) == [("a", "2024-03-14"), ("b", "2024-03-14 09:30:00")]


def workbook(*rows, stored=None):
    """openpyxl stores no value for a formula."""
    book = openpyxl.Workbook()
    list(map(book.active.append, rows))
    book.save("plain.xlsx")
    with zipfile.ZipFile("plain.xlsx") as plain, zipfile.ZipFile("d.xlsx", "w") as edited:
        for name in plain.namelist():
            content = re.sub(rb"><f>[^<]*</f><v ?(/>|></v>)", stored, plain.read(name)) if stored else plain.read(name)
            edited.writestr(name, content)
    return "d.xlsx"


def test_a_formula_needs_a_stored_value_where_it_is_read(caplog):
    rows = [["question", "answer"], ["a", 1], ["b", "=1+1"]]
    with pytest.raises(InputError, match=r"d.xlsx:3: the formula in B3 has no stored value"):
        read(workbook(*rows))
    with pytest.raises(InputError, match="formula in A2"):
        read(workbook(["question"], ["=B1"], ["a"]))
    assert read(workbook(*rows, stored=b"><f>1+1</f><v>2</v>")) == [("a", "1"), ("b", "2")]
    assert read(workbook(*rows, stored=b' t="str"><f>""</f><v></v>')) == [("a", "1"), ("b", None)]
    assert read(workbook(["question", "answer", "size"], ["a", 1, "=LEN(A2)"], ["Total", "=SUM(B2)"])) == [("a", "1")]
    assert "column C has formulas with no stored value" in caplog.text


@pytest.mark.parametrize(
    "lines",
    [
        ["One, two", "", "Three"],
        ["Write a poem.", "Fill in the form with name, label, and date."],
        ["Name a problem, question, or idea.", "Sort these: text, label, input"],
        ["Define input, output, prompt", "First, question, then answer."],
        ["Fill in name,label,date", "Rank text, label, input", "Question", "Call f(a,input,b)"],
        ["[Task 1] Write a poem.", "[Task 2] Go on."],
        ["{x | x > 0} is what?"],
    ],
)
def test_plain_text_is_a_prompt_a_line(lines):
    text, prompts = "\n".join(lines), [(line, None) for line in lines if line]
    assert read(saved(text, "d.txt")) == read(saved(gzip.compress(text.encode()), "d.txt.gz")) == prompts


def test_a_line_of_plain_text_that_could_be_a_header_gets_a_note(caplog):
    assert len(read(saved("Red\nRun\nQuestion\nSun\n", "d.txt"))) == 4
    assert "d.txt:3: this line is read as a prompt" in caplog.text


@pytest.mark.parametrize("text", [table("\t"), "May\n" + table(), json.dumps(ROWS, indent=1), json.dumps({"": ROWS})])
def test_a_table_or_json_may_be_called_txt(text):
    assert read(saved(text, "d.txt")) == PAIRS


@pytest.mark.parametrize(
    "text",
    ["\nquestion\nWhy?\n", "May\nquestion\nWhy?\n", "May\nDraft\n\nquestion\nWhy?\n", "May\nid,question\n1,Why?\n"],
)
def test_a_table_called_txt_needs_no_answers(text):
    assert read(saved(text, "d.txt")) == [("Why?", None)]


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        (
            "question,gold,type\nWhat is 1+1?,2,text\nOpposite of input?,output,text\n",
            [("What is 1+1?", None), ("Opposite of input?", None)],
        ),
        ("| question | answer |\n|:---|--:|\n| a \\| b | 1 |\n", [("a | b", "1")]),
        ('question | answer\n--- | ---\n"q" is? | 1\n', [('"q" is?', "1")]),
        ("|question|\n|---|\n|q|\n", [("q", None)]),
        ("question,gold\na,b\ninput,output\n", [("a", None), ("input", None)]),
        (",question,answer\n0,input,output\n", [("input", "output")]),
        ("\tquestion\n0\tWhy, then?\n", [("Why, then?", None)]),
        (",prompt,answer,type\nfirst,Hi,Hello,question\n", [("Hi", "Hello")]),
        ("question\tanswer\nf(a,input,output,b)\t1\n", [("f(a,input,output,b)", "1")]),
        ("category,question,answer\nTotal,What is 2 and 3?,5\n", [("What is 2 and 3?", "5")]),
        ("category,question,answer\nTotal,5-3,2\n", [("5-3", "2")]),
        ("question\nHello, how are you?\n", [("Hello, how are you?", None)]),
        (
            'question\nName a problem, question, or idea.\n"a,\nb"\n',
            [("Name a problem, question, or idea.", None), ("a,\nb", None)],
        ),
        ('question,answer\nq,"[1, 2]"\n', [("q", "[1, 2]")]),
        ('question,answers\nq,"[0, 1)"\n', [("q", "[0, 1)")]),
    ],
)
def test_data_is_not_taken_for_layout(text, rows, caplog):
    assert read(saved(text)) == rows
    assert not caplog.text


@pytest.mark.parametrize(
    ("text", "note"),
    [
        *(("Title\n\nBy me\nquestion,answer\nq,1\n", f"d.csv:{line}: this row is above the header") for line in (1, 3)),
        ("question,answer\nq,1\nquestion,answer\n", "d.csv:3: this row is taken for"),
        ("id,question,answer,by\n1,q,1,me\nTotal,,$1.00,all\n", "d.csv:3: this row is taken for"),
        ('{"question": "q", "answer": 1}\n{}\n', "d.csv:2: this row is empty"),
    ],
)
def test_a_note_names_each_row_that_is_left_out(text, note, caplog):
    assert read(saved(text)) == [("q", "1")]
    assert note in caplog.text


@pytest.mark.parametrize("row", ["q;1.250", "q;1 234,5", 'q,"3,5"'])
def test_an_answer_in_doubt_is_kept_with_a_note(row, caplog):
    assert read(saved(f"question{row[1]}answer\n{row}\n")) == [("q", row[2:].strip('"'))]
    assert "An answer such as" in caplog.text


@pytest.mark.parametrize("answers", [["Lima", "Ciudad de los Reyes"], ["it's", 'a "b", c', "\\frac{1}{2}", "x " * 50]])
def test_a_list_of_answers_survives_a_table(answers):
    pd.DataFrame({"question": "q", "answers": [answers, np.array(answers, object), json.dumps(answers)]}).to_csv(
        "d.csv"
    )
    assert read("d.csv") == [("q", answers)] * 3


def test_a_wide_table():
    header = ["question", *(f"c{n}" for n in range(20_000))]
    assert read(saved(table(header=header, rows=[["q"] * len(header)]))) == [("q", None)]
    with pytest.raises(InputError, match=r"d.csv:2: this row has 1 cells, and the header has 20001"):
        read(saved(table(header=header, rows=[["q"]])))


# As version 0.1 read them.
@pytest.mark.parametrize(
    ("name", "text", "rows"),
    [
        ("d.csv", "kind,question\nTotal,a\nSum,b\n", [{"kind": "Sum", "question": "b"}]),
        ("d.csv", "question,answers\nq,['a']\n", [{"question": "q", "answers": "['a']"}]),
    ],
)
def test_legacy_data_has_the_rows_of_the_first_release(name, text, rows):
    old, new = (Rows([saved(text, name)], kind(train=name)) for kind in (LegacyData, DataConfig))
    assert list(map(old.read, old.chosen)) == rows != list(map(new.read, new.chosen))


def test_unquoted_tabs():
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
        ("question\nA poem.\0\n", "d.csv: this is not UTF-8 text, since it holds a NUL"),
        ('{"columns": ["question"], "data": [["a", 1]]}', "more cells than there are `columns`"),
        (b"\xd0\xcf\x11\xe0", "Save it as xlsx"),
        (json.dumps({"train": ROWS, "test": ROWS}), "it has rows under each of train, test"),
    ],
)
def test_refusals(content, message):
    with pytest.raises(InputError, match=message):
        read(saved(content))


@pytest.mark.parametrize("block", [16, 1 << 20])
def test_the_limit_is_on_a_row_however_it_is_saved(block, monkeypatch):
    monkeypatch.setattr(objects, "_BLOCK", block)
    monkeypatch.setattr(objects, "MAX_ROW", 100)
    assert read(saved(json.dumps({"data": ROWS * 20}), "d.json")) == PAIRS * 20
    for size in (101, 1000):
        long = {"question": "x" * (size - 16)}
        texts = [json.dumps(it) for it in (long, [ROWS[1], long], {"data": [long]})]
        for text in [*texts, f"{json.dumps(ROWS[1])}\n{texts[0]}"]:
            with pytest.raises(InputError, match=r"d.json:\d: this row is longer than the limit of 100"):
                read(saved(text, "d.json"))


def test_an_object_around_the_rows_has_a_limit_too(monkeypatch):
    monkeypatch.setattr(objects, "_BLOCK", 16)
    monkeypatch.setattr(objects, "MAX_WRAPPED", 500)
    with pytest.raises(InputError, match=r"limit of 500 characters. Save a row a line"):
        read(saved(json.dumps({"data": ROWS * 20}), "d.json"))


def test_a_terminal_shows_how_far_the_reading_is(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    show_data(saved(table(rows=PAIRS * 400)))
    printed = capsys.readouterr()
    assert all(text in printed.err for text in ("reading", "checking", "/1200")) and "1,200 rows" in printed.out
    assert not progress.watchers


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
    assert [row for _, row in read_hub("./repository", None, HELD_OUT, legacy=False)] == ROWS
    with pytest.raises(InputError, match="has no train split, only test"):
        list(read_hub("./repository", None, TRAINING, legacy=False))
    with pytest.raises(InputError, match="nobody/nothing is not a file, a folder or a data set that the hub serves"):
        read("hf::nobody/nothing:main#5")
