"""Rows with images, as TRL, verl and ms-swift write them."""

import base64
import pickle
from pathlib import Path

import datasets
import pyarrow
import pytest
from pyarrow import parquet

from tests import tiny, tiny_vision
from tests.tiny_vision import parts, picture, saved
from treadle import InputError
from treadle.config.data import DataConfig
from treadle.data.prompts import PromptReader, TrainingSet
from treadle.data.rows import Rows
from treadle.images import data_url, images_in

PNG = saved(picture(0))
TEXT = {"type": "text", "text": "Why?"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    for seed, name in enumerate(["data/a.png", "b.png"]):
        picture(seed).save(name)


@pytest.fixture(scope="module")
def codec(model_of):
    return tiny_vision.codec(model_of("qwen3_vl"))


def reader(codec, source, **options):
    data = DataConfig(train=source)
    return PromptReader(Rows([source], data), data, codec, **options)


def jsonl(*rows):
    return tiny.write_rows(Path("data/d.jsonl"), rows)


def in_parquet(*rows):
    parquet.write_table(pyarrow.Table.from_pylist(list(rows)), "data/d.parquet")
    return "data/d.parquet"


def user(content):
    return [{"role": "user", "content": content}]


def from_datasets(row):
    datasets.Dataset.from_list([row]).save_to_disk("saved")
    return "saved"


def in_csv(text):
    Path("data/d.csv").write_text(text)
    return "data/d.csv"


@pytest.mark.parametrize(
    ("write", "row"),
    [
        (jsonl, {"messages": user("<image>Why?"), "images": ["a.png"]}),
        (jsonl, {"messages": user("Why?"), "images": ["data/a.png"]}),
        (jsonl, {"query": "<img>a.png</img>Why?"}),
        (jsonl, {"question": "Why?", "Image": data_url(PNG)}),
        (jsonl, {"question": "Why?", "images": base64.b64encode(PNG).decode()}),
        (jsonl, {"prompt": user([{"type": "image", "image": "a.png"}, TEXT])}),
        (jsonl, {"prompt": user([{"type": "image", "url": "file://a.png"}, TEXT])}),
        (jsonl, {"prompt": user([{"image": "a.png"}, {"text": "Why?"}])}),
        (jsonl, {"prompt": user(parts(picture(0), "Why?"))}),
        (in_parquet, {"prompt": user("<image>Why?"), "images": [{"bytes": PNG, "path": "gone.png"}]}),
        (in_parquet, {"prompt": user("<image>Why?"), "images": [{"bytes": None, "path": "a.png"}]}),
        (in_parquet, {"prompt": user([{"type": "image"}, TEXT]), "image": PNG}),
        (from_datasets, {"prompt": user([{"type": "image"}, TEXT]), "image": picture(0)}),
        (in_csv, "question,image\nWhy?,a.png\n"),
        (in_csv, "question,images\nWhy?,['a.png']\n"),
    ],
    ids=range(15),
)
def test_each_layout_makes_the_same_prompt(codec, write, row):
    assert reader(codec, write(row)).one(0).ids == codec.encode(user(parts(picture(0), "Why?")))


def test_a_users_loop_can_give_pictures(codec):
    prompt = reader(codec, jsonl({"question": "a"})).given({"question": "Why?", "image": picture(0)}, 1)
    assert prompt.ids == codec.encode(user(parts(picture(0), "Why?")))


def test_images_fill_their_places_in_order_and_rows_may_have_none(codec):
    rows = [{"question": "A<image>B<image>", "images": ["b.png", "a.png"]}, {"question": "Why?", "images": []}]
    read = reader(codec, in_parquet(*rows))
    assert read.one(0).ids == codec.encode(user(parts("A", picture(1), "B", picture(0))))
    assert read.one(1).messages == user("Why?")
    assert reader(codec, jsonl({"question": "Is <image> a tag?"})).one(0).messages == user("Is <image> a tag?")


def test_a_teachers_own_text_keeps_the_image(codec):
    read = reader(codec, jsonl({"question": "Why?", "image": "a.png", "teacher_prompt": "So."}), teacher_prompt=True)
    assert read.one(0).teacher_ids == codec.encode(user(parts(picture(0), "So.")))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"images": ["c.png"]}, "there is no image c.png"),
        ({"images": ["d.jsonl"]}, "image 1: it is not a file of one of these kinds"),
        ({"images": ["."]}, "cannot be read: Is a directory"),
        ({"images": ["https://example.org/a.png"]}, "fetches nothing"),
        ({"images": [None]}, "but this row has None"),
        ({"question": "<image>", "images": None}, "places for 1 images, but the row has 0"),
        ({"question": "<image>", "images": ["a.png"] * 2}, "places for 1 images, but the row has 2"),
        ({"question": user([{"type": "image"}])}, "places for 1 images"),
        ({"videos": ["a.mp4"]}, "only text and images"),
    ],
)
def test_an_error_names_the_row(codec, row, message):
    read = reader(codec, jsonl({"question": "Fine."}, {"question": "Why?"} | row))
    with pytest.raises(InputError, match=f"d.jsonl:2: .*{message}"):
        read.all(read.rows.chosen)


def test_a_training_set_keeps_no_pictures_but_knows_them_apart(codec, caplog):
    def made(*held_out):
        return TrainingSet(read, read.rows.chosen, held_out)

    large = data_url(saved(picture(2, 200, 200)))
    read = reader(codec, jsonl(*({"question": "Why?", "image": it, "answer": 1} for it in ("a.png", "b.png", large))))
    train = made()
    assert "copies" not in caplog.text and len(pickle.dumps(train.checked)) < len(large) / 10
    assert images_in(train.get(0).ids)[0][1].data == PNG and len(made(read.one(2))) == 2
    picture(9).save("b.png")
    assert made().fingerprint != train.fingerprint
    with pytest.raises(InputError, match=r"d.jsonl:2: this row's image has changed"):
        train.get(1)
