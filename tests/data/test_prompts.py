import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from treadle import InputError
from treadle.chat.tokenizer import ChatTokenizer
from treadle.config.data import Columns, DataConfig
from treadle.data import prompts as sets
from treadle.data.layouts import understand
from treadle.data.mixture import Curriculum, Mixture
from treadle.data.prompts import PromptReader, TrainingSet, split
from treadle.data.rows import Rows
from treadle.rollout.steps import Draws

USER, REPLY = {"role": "user", "content": "q"}, {"role": "assistant", "content": "5"}
GOOD = b'{"question": "q", "answer": 1}\n'


@pytest.fixture
def load(tmp_path):
    def load(content, room=None, **options):
        (path := tmp_path / "d.jsonl").write_bytes(content)
        data = DataConfig(train=path, **options)
        return (read := reader(data, room)).all(read.rows.chosen)

    return load


def reader(data, room=None):
    return PromptReader(Rows(data.train_sources, data), data, ChatTokenizer(tiny.make_tokenizer(), data), room)


def training_set(path, rows, **options):
    read = reader(data := DataConfig(train=tiny.write_rows(path, rows), **options))
    kept, held = split(read.rows, data)
    return TrainingSet(read, kept, held_out := read.all(held)), held_out


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"question": "q", "answer": "5"}, "5"),
        ({"Question": "q", " ANSWER": 5.0}, "5"),
        ({"question": "q", "ground_truth": "2 + 3 = 5\nA: 5"}, "5"),
        ({"question": "q", "answer": 0}, "0"),
        ({"question": "q", "answer": "1000+5=<<1000+5=1005>>1005\n#### 1,005"}, "1005"),
        ({"question": "q", "answer": "#### Steps\nAdd them."}, "#### Steps\nAdd them."),
        ({"question": "q", "answer": ["a", "b"]}, ["a", "b"]),
        ({"question": "q", "answer": float("nan")}, None),
        ({"problem": "q", "solution": "long", "answer": "5"}, "5"),
        ({"prompt": [USER], "solution": "long", "reward_model": {"ground_truth": "5"}}, "5"),
        ({"messages": [USER]}, None),
        ({"messages": [USER], "solution": "<answer>5</answer>"}, "5"),
        ({"problem": "q", "solution": r"Not $\boxed{1}$ but $\boxed{\frac{1}{2}}$."}, r"\frac{1}{2}"),
        ({"problem": "q", "messages": [USER, {**REPLY, "content": r"So $\boxed{5}$."}, REPLY]}, "5"),
        ({"prompt": [{**USER, "tool_calls": None}], "label": 5, "metadata": {}}, "5"),
        ({"prompt": json.dumps([USER, REPLY])}, "5"),
        ({"input": "q", "Ground Truth": "5"}, "5"),
        ({"query": "q", "response": "5", "history": []}, "5"),
        ({"instruction": "q", "input": "", "output": "5"}, "5"),
        ({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "5"}]}, "5"),
        ({"conversation": [{"human": "q", "assistant": "5"}]}, "5"),
        ({"messages": [USER, REPLY]}, "5"),
        ({"messages": [USER, REPLY], "answer": "6"}, "6"),
        ({"messages": [{"role": "User", "content": [{"type": "text", "text": "q"}]}]}, None),
    ],
)
def test_layouts(row, answer):
    assert understand(row, DataConfig(train="t")) == ([USER], answer)


def shuffled(train, seed):
    return Curriculum(Mixture([train], [1]), seed)


def test_history_and_input_join_the_prompt():
    row = {"instruction": "Add.", "input": "2, 3", "output": 5, "history": [["q", "5"]], "system_prompt": "s"}
    expected = [{"role": "system", "content": "s"}, USER, REPLY, {"role": "user", "content": "Add.\n2, 3"}]
    assert understand(row, DataConfig(train="t")) == (expected, "5")


def test_a_row_has_its_own_tools_and_template_arguments(load):
    row = {"question": "q", "tools": '[{"name": "add"}]', "chat_template_kwargs": {"enable_thinking": True}}
    text = tiny.make_tokenizer().decode(load(json.dumps(row).encode())[0].ids)
    assert '"add"' in text and text.endswith("a:<think>")


def test_named_columns_win():
    row = {"question": "no", "answer": "no", "q": "q", "gold": {"value": 2}}
    assert understand(row, DataConfig(train="t", columns=Columns(prompt="q", answer="gold.value"))) == ([USER], "2")


def test_a_rows_own_system_prompt_wins():
    own = {"role": "system", "content": "own"}
    assert understand({"messages": [USER]}, DataConfig(train="t", system="s"))[0] == [
        {"role": "system", "content": "s"},
        USER,
    ]
    assert understand({"messages": [own, USER]}, DataConfig(train="t", system="s"))[0] == [own, USER]
    assert understand({"question": "q", "system": "own"}, DataConfig(train="t", system="s"))[0] == [own, USER]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n  \n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(load, encoding, newline):
    lines = [json.dumps({"question": text, "answer": "é"}, ensure_ascii=False) for text in ("a\u2028b", "日本")]
    prompts = load(newline.join(lines).encode(encoding))
    assert [(p.messages[0]["content"], p.answer) for p in prompts] == [("a\u2028b", "é"), ("日本", "é")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n \n", "d.jsonl: this file has no rows"),
        (GOOD + b'\n{"question": "q"', "d.jsonl:3: this is not valid JSON"),
        (GOOD + b"[1]", "d.jsonl:2: this line holds a list"),
        (GOOD + b'{"body": "q"}', "d.jsonl:2: this row has no prompt. Its columns are: body"),
        (GOOD + b'{"question": " "}', "d.jsonl:2: this row's prompt is empty"),
        (
            GOOD + b'{"question": "\x81\x40"}',
            "d.jsonl: this is not UTF-8 text. Save the file as UTF-8, or set data.enc",
        ),
        (GOOD + b'{"question": "<img>a.png</img>q"}', "d.jsonl:2: there is no image a.png"),
        (GOOD + b'{"question": [{"role": "user", "content": [{"type": "input_audio"}]}]}', "holds `audio` content"),
        (GOOD + b'{"question": "q", "x": %s}' % (b"[" * 64 + b"]" * 64), "d.jsonl:2: this row is nested too deeply"),
        (b"[" + GOOD, "d.jsonl:2: this is not valid JSON: the file ends before its array does"),
        (GOOD + b'{"question": "\\ud83d"}', "d.jsonl:2: this row holds half"),
        (GOOD + b'{"messages": [{"from": "alien"}]}', "d.jsonl:2: message 1 needs"),
        (GOOD + b'{"question": "q", "audios": ["a.wav"]}', "d.jsonl:2: this row has `audios`"),
        (b"[" * 100_000, "d.jsonl:1: this row is nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_the_line(load, content, message):
    with pytest.raises(InputError) as error:
        load(content)
    assert message in str(error.value)


def test_a_named_column_that_is_missing(load):
    with pytest.raises(InputError, match=r"d.jsonl:1: data.columns.answer is `gold`, but this row's columns are: q"):
        load(GOOD, columns={"answer": "gold"})


@pytest.mark.parametrize("limit", [{"room": 10}, {"max_prompt_tokens": 10, "room": 99}])
def test_long_prompts_are_counted_and_never_cut(load, limit, caplog):
    long = b'{"question": "%s"}\n' % (b"x" * 20)
    assert [prompt.line for prompt in load(GOOD + long + GOOD + long, **limit)] == [1, 3]
    assert "2 of 4 prompts are over the limit of 10 tokens" in caplog.text
    with pytest.raises(InputError, match="1 of 1 prompts are over"):
        load(long, **limit)


names = st.sampled_from(
    [
        "messages",
        "question",
        "answer",
        "role",
        "content",
        "text",
        "user",
        "assistant",
        "system",
        "history",
        "from",
        "instruction",
        "input",
    ]
)
values = st.recursive(names | st.none() | st.floats(), lambda v: st.lists(v) | st.dictionaries(names, v), max_leaves=8)


@given(st.dictionaries(names, values))
def test_any_row_is_understood_or_refused(row):
    try:
        messages, _ = understand(row, DataConfig(train="t"))
    except InputError:
        return
    assert all(isinstance(message["content"], str) for message in messages)
    assert messages[-1]["role"] != "assistant"


def test_each_epoch_is_a_new_order_of_every_prompt(tmp_path):
    train, _ = training_set(tmp_path / "d.jsonl", [{"question": n} for n in range(20)])

    def epochs(seed):
        return [[shuffled(train, seed)(20 * epoch + n).line for n in range(20)] for epoch in range(2)]

    first, second = epochs(0)
    assert sorted(first) == sorted(second) == list(range(1, 21))
    assert first != second and epochs(0) == [first, second] != epochs(1)


@pytest.mark.parametrize("large", [20_000, 10])
def test_no_copy_of_a_held_out_prompt_is_trained_on(tmp_path, monkeypatch, large):
    monkeypatch.setattr(sets, "LARGE", large)
    train, held = training_set(
        tmp_path / "d.jsonl", [{"question": n % 20, "answer": 1} for n in range(60)], holdout=0.1
    )
    drawn = {prompt.row["question"] for _, prompt in Draws(shuffled(train, 0)).take(120)}
    assert len(held) == 6 and drawn == set(range(20)) - {prompt.row["question"] for prompt in held}
    with pytest.raises(InputError, match="leaves none of the 2 rows"):
        training_set(tmp_path / "d.jsonl", [{"question": "q"}] * 2, holdout=2)


def test_a_large_set_is_tokenised_as_it_is_drawn_and_passes_over_bad_rows(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(sets, "LARGE", 10)
    monkeypatch.setattr(sets, "SAMPLE", 2)
    rows = [{"question": n} for n in range(20)]
    rows[3], rows[4], rows[5] = {"question": "x" * 99}, {"body": "q"}, {"question": "y" * 30}
    train, _ = training_set(tmp_path / "d.jsonl", rows, max_prompt_tokens=50)
    (tmp_path / "d.jsonl").unlink()
    drawn = [prompt for _, prompt in Draws(shuffled(train, 0)).take(18)]
    assert len(train.checked) == 2 and sorted(prompt.line for prompt in drawn) == [1, 2, 3, *range(6, 21)]
    assert max(len(prompt.ids) for prompt in drawn) <= train.longest <= 50
    assert (
        "d.jsonl:4: this prompt of 104 tokens is too long" in caplog.text
        and "d.jsonl:5: this row has no" in caplog.text
    )
    assert training_set(tmp_path / "e.jsonl", rows)[0].fingerprint == train.fingerprint
    assert training_set(tmp_path / "e.jsonl", [*rows[:-1], {"question": "new"}])[0].fingerprint != train.fingerprint


@pytest.mark.parametrize("questions", ["abc", "aaa"])
def test_chats_that_share_a_line_are_each_read_as_themselves(tmp_path, questions):
    rows = [{"prompt": question, "response": str(number)} for number, question in enumerate(questions)]
    (file := tmp_path / "rows.json").write_text(json.dumps(rows))
    read = reader(DataConfig(train=str(file), layout="chats"))
    train = TrainingSet(read, read.rows.chosen)
    assert [train.get(at).row for at in range(3)] == rows
