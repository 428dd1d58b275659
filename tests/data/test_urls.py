"""Data at a URL reads as the same files do here."""

import functools
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import openpyxl
import pytest
from PIL import Image

from tests import tiny
from treadle.config.data import DataConfig
from treadle.data.layouts import illustrated
from treadle.data.rows import Rows
from treadle.errors import InputError


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for name in ("train-0", "train-1", "test"):
        tiny.write_rows(folder / f"{name}.jsonl", [{"question": f"{name} {n}"} for n in range(3)])
    book = openpyxl.Workbook()
    for month in ("May", "June"):
        for row in ("question", month):
            (book[month] if month in book else book.create_sheet(month)).append([row])
    book.save(folder / "book.xlsx")
    (folder / "broken.json").write_text('{"question": "a"}\n{"question": ')
    Image.new("RGB", (4, 4), "red").save(folder / "red.png")
    fsspec.filesystem("memory").put(str(folder), f"memory://{folder}", recursive=True)
    return folder


def read(source):
    rows = Rows([source], DataConfig(train=source))
    return [rows.read(index) for index in rows.chosen]


@pytest.mark.parametrize("name", ["/test.jsonl", "/train-*.jsonl@[1:5]", "", "/", ":test", "/book.xlsx:June", "#2"])
def test_each_form_of_source(folder, name):
    assert read(f"memory://{folder}{name}") == read(f"{folder}{name}") == read(f"file://{folder}{name}")


@pytest.mark.parametrize(("name", "problem"), [("none.csv", ": there is no such file"), ("broken.json", ":2: ")])
def test_an_error_names_the_url(folder, name, problem):
    with pytest.raises(InputError, match=f"^memory://{folder}/{name}{problem}"):
        read(f"memory://{folder}/{name}")


def test_an_image_beside_the_file(folder):
    shown = functools.partial(illustrated, [{"role": "user", "content": "What?"}], {"images": ["red.png"]})
    assert shown(f"memory://{folder}/test.jsonl") == shown(f"{folder}/test.jsonl")


def test_a_file_on_the_web(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        site = f"http://127.0.0.1:{server.server_port}"
        assert read(f"{site}/test.jsonl?signed=a/b") == read(f"{folder}/test.jsonl")
        with pytest.raises(InputError, match="there is no such file"):
            read(f"{site}/none.jsonl")
        server.shutdown()
