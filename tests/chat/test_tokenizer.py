import pytest

from tests import tiny
from treadle import InputError
from treadle.chat.tokenizer import ChatTokenizer
from treadle.config.data import DataConfig

HELLO = [{"role": "user", "content": "hi"}]


def rendered(tokenizer, messages=HELLO, **data):
    codec = ChatTokenizer(tokenizer, DataConfig(train="t", **data))
    return codec.verbatim(codec.encode(messages))


@pytest.mark.parametrize(
    ("template", "adds_bos", "expected"),
    [
        ("{{ bos_token }}{{ messages[0].content }}", True, "<s>hi"),
        ("{{ messages[0].content }}", True, "<s>hi"),
        (None, True, "<s>hi"),
        ("{{ bos_token }}{{ messages[0].content }}", False, "<s>hi"),
        (None, False, "hi"),
    ],
)
def test_one_bos_for_a_model_that_wants_one(template, adds_bos, expected):
    assert rendered(tiny.make_tokenizer(template, adds_bos)) == expected


def test_a_template_is_not_told_the_real_date():
    tokenizer = tiny.make_tokenizer("{{ strftime_now('%d %b %Y %H:%M') }}")
    assert rendered(tokenizer) == "01 Jan 2026 00:00"
    assert rendered(tokenizer, date="2030-05-06") == "06 May 2030 00:00"


def test_template_arguments(caplog):
    assert rendered(tiny.make_tokenizer(), template={"enable_thinking": True}) == "u:hi</s>a:<think>"
    assert not caplog.messages
    assert rendered(tiny.make_tokenizer(), template={"enable_thinkin": True}) == "u:hi</s>a:"
    assert "data.template.enable_thinkin has no effect" in caplog.text


def test_a_template_from_a_file(tmp_path):
    (tmp_path / "t.jinja").write_bytes("Q\r\n{{ messages[0].content }}".encode("utf-8-sig"))
    assert rendered(tiny.make_tokenizer(None), template={"chat_template": str(tmp_path / "t.jinja")}) == "Q\nhi"


@pytest.mark.parametrize(
    ("template", "arguments", "message"),
    [
        (None, {}, "no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", {}, "Roles must alternate"),
        (tiny.TEMPLATE, {"truncation": True}, "truncation is not an argument of the template"),
    ],
)
def test_refusals(template, arguments, message):
    with pytest.raises(InputError, match=message):
        rendered(tiny.make_tokenizer(template), HELLO * 2, template=arguments)


def test_text_keeps_thinking_marks_and_drops_other_special_tokens():
    tokenizer = tiny.make_tokenizer()
    ids = [*tokenizer("<think>é</think> b .</s>")["input_ids"], tiny.VOCABULARY - 1]
    assert ChatTokenizer(tokenizer, DataConfig(train="t")).readable(ids) == "<think>é</think> b ."
