import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from treadle import InputError
from treadle.chat.codec import Codec
from treadle.config.schema import Columns, DataConfig
from treadle.data.layouts import understand
from treadle.data.prompts import Shuffled, load_prompts

USER, REPLY = {"role": "user", "content": "q"}, {"role": "assistant", "content": "5"}
GOOD = b'{"question": "q", "answer": 1}\n'


@pytest.fixture
def load(tmp_path):
    def load(content, room=None, **options):
        (path := tmp_path / "d.jsonl").write_bytes(content)
        data = DataConfig(train=path, **options)
        return load_prompts(data.train, data, Codec(tiny.make_tokenizer(), data), room)

    return load


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"question": "q", "answer": "5"}, "5"),
        ({"Question": "q", " ANSWER": 5.0}, "5"),
        ({"question": "q", "answer": 0}, "0"),
        ({"question": "q", "answer": "1000+5=<<1000+5=1005>>1005\n#### 1,005"}, "1005"),
        ({"question": "q", "answer": "#### Steps\nAdd them."}, "#### Steps\nAdd them."),
        ({"question": "q", "answer": ["a", "b"]}, ["a", "b"]),
        ({"question": "q", "answer": float("nan")}, None),
        ({"problem": "q", "solution": "long", "answer": "5"}, "5"),
        ({"prompt": [USER], "solution": "long", "reward_model": {"ground_truth": "5"}}, "5"),
        ({"messages": [USER]}, None),
        ({"messages": [USER, REPLY]}, "5"),
        ({"messages": [USER, REPLY], "answer": "6"}, "6"),
        ({"messages": [{"role": "User", "content": [{"type": "text", "text": "q"}]}]}, None),
    ],
)
def test_layouts(row, answer):
    assert understand(row, Columns(), None) == ([USER], answer)


def test_named_columns_win():
    row = {"question": "no", "answer": "no", "q": "q", "gold": {"value": 2}}
    assert understand(row, Columns(prompt="q", answer="gold.value"), None) == ([USER], "2")


def test_a_rows_own_system_prompt_wins():
    own = {"role": "system", "content": "own"}
    assert understand({"messages": [USER]}, Columns(), "s")[0] == [{"role": "system", "content": "s"}, USER]
    assert understand({"messages": [own, USER]}, Columns(), "s")[0] == [own, USER]
    assert understand({"question": "q", "system": "own"}, Columns(), "s")[0] == [own, USER]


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
        (GOOD + b'{"text": "q"}', "d.jsonl:2: this row has no prompt. Its columns are: text"),
        (GOOD + b'{"question": " "}', "d.jsonl:2: this row's prompt is empty"),
        (GOOD + b'{"question": "caf\xe9"}', "d.jsonl:2: this is not UTF-8"),
        (GOOD + b'{"question": "\\ud83d"}', "d.jsonl:2: this row holds half"),
        (GOOD + b'{"messages": [{"from": "human"}]}', "d.jsonl:2: message 1 needs"),
        (GOOD + b'{"question": "q", "images": ["a.png"]}', "d.jsonl:2: this row has `images`"),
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


names = st.sampled_from(["messages", "question", "answer", "role", "content", "text", "user", "assistant", "system"])
values = st.recursive(names | st.none() | st.floats(), lambda v: st.lists(v) | st.dictionaries(names, v), max_leaves=8)


@given(st.dictionaries(names, values))
def test_any_row_is_understood_or_refused(row):
    try:
        messages, _ = understand(row, Columns(), None)
    except InputError:
        return
    assert all(isinstance(message["content"], str) for message in messages)
    assert messages[-1]["role"] != "assistant"


def test_each_epoch_is_a_new_order_of_every_prompt():
    def epochs(seed):
        return [[Shuffled(range(20), seed)(20 * epoch + n) for n in range(20)] for epoch in range(2)]

    first, second = epochs(0)
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second and epochs(0) == [first, second] != epochs(1)
