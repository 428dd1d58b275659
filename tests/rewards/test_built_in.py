import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle.chat.formats import format_of
from treadle.chat.replies import Completion, ReplyReader
from treadle.rewards import text
from treadle.rewards.maths import cosine, math
from treadle.rewards.text import repetition


@pytest.mark.parametrize(
    ("reply", "answer", "score"),
    [
        ("#### 42\n" + "Then 7 more things happened. " * 14, "42", 1),
        ("#### 42 " + "and so on " * 40, "42", 1),
        ("#### 42" + " It took 3 tries, or 4." * 20, "42", 1),
        ("#### 42" + "x" * 400, "42", 1),
        ("#### 1. Multiply\n6 * 7 is 42", "42", 1),
        ("#### 41 or 42", "42", 0),
        ("maybe 41, 42 or 43", "42", 0),
        ("maybe 41, 43 or 42", "42", 0),
        ("It is 41 or 42 apples.", "42", 0),
        ("6 * 7 = 42", "42", 1),
        ("She pays $1,005.00 in all.", "1005", 1),
        ("#### 1,005", "1005", 1),
        ("#### Step 1\nMultiply 6 by 7.\n#### Step 2\nThat gives 42.", "42", 1),
        ("**Answer:** 42\n\nThat took 3 steps.", "42", 1),
        ("<answer>42</answer> of 50", "<answer>42</answer>", 1),
        (r"\boxed{41}, no: \boxed{42}", "42", 1),
        (r"\boxed{42}, no: \boxed{41}", "42", 0),
        (r"42 gives \boxed{42", "42", 0),
        (r"\boxed{0.5}", r"It is $\boxed{\frac{1}{2}}$.", 1),
        (r"\boxed{\{2, 1\}}", r"\{1, 2\}", 1),
        (r"2\sqrt{2}", r"\sqrt{8}", 1),
        ("-42", "42", 0),
        ("", "42", 0),
        ("2", ["1", "2"], 1),
        ("42", None, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_math(reply, answer, score):
    assert math(reply, answer) == score


@pytest.mark.parametrize(
    ("reply", "answer", "exact", "f1"),
    [
        ("“The Rome.”", "rome", 1, 1),
        ("Omar lives in Rome.", "Rome", 0, 0.4),
        ("Rome Rome", "Rome", 0, 2 / 3),
        ("A", "A", 1, 1),
        ("", "A", 0, 0),
        ("-5", "5", 0, 0),
        ("1.5", "15", 0, 0),
        ("C", "C++", 0, 0),
        ("<answer>no</answer>", ["yes", "no"], 1, 1),
        ("x", None, None, None),
    ],
)
def test_exact_and_f1(reply, answer, exact, f1):
    assert (text.exact(reply, answer), text.f1(reply, answer)) == pytest.approx((exact, f1))


@given(st.text(max_size=20), st.text(max_size=20).filter(str.split))
def test_f1_is_a_share_and_an_answer_matches_itself(reply, answer):
    assert 0 <= text.f1(reply, answer) <= 1
    assert text.exact(answer, answer) == 1


@pytest.mark.parametrize(
    ("prompt", "completion", "reply", "well_formed"),
    [
        ("q", " 42 ", "42", 0),
        ("q", "<think>41</think>\n42", "42", 1),
        ("q", "<think>it is 42", "", 0),
        ("q", "<think>42</think>", "", 0),
        ("q", "<think>a</think>b<think>c</think>d", "d", 0),
        ("q<think>\n", "41</think>42", "42", 1),
        ("q<think>\n", "it is 42", "", 0),
        ("q<think>\n\n</think>\n", "42", "42", 0),
    ],
)
def test_only_what_follows_the_thinking_is_graded(prompt, completion, reply, well_formed):
    assert ReplyReader(format_of(""), prompt).completion(completion) == Completion(completion, reply)
    assert text.format(prompt, completion, reply) == well_formed


@pytest.mark.parametrize(("reply", "score"), [("<answer>1</answer>", 1), ("1", 0), ("<answer>1</answer>" * 2, 0)])
def test_format_with_answer_tags(reply, score):
    assert text.format("q", f"<think>a</think>{reply}", reply, answer_tags=True) == score


@pytest.mark.parametrize(
    ("reply", "length", "score"), [("4", 0, 1), ("4", 5, 0.75), ("4", 10, 0.5), ("5", 0, -0.5), ("5", 10, 0)]
)
def test_cosine(reply, length, score):
    assert cosine(reply, "4", [0] * length, 10) == pytest.approx(score)


@pytest.mark.parametrize(
    ("text", "score"), [("a b", 0), ("a b c d", 0), ("a b c A B C", -0.25), ("a a a a a a", -0.75)]
)
def test_repetition(text, score):
    assert repetition(text) == score


@pytest.mark.parametrize("asked", ["23 + 37", "6 * 10", "120 / 2", r"$6 \times 10$"])
def test_the_sum_that_was_asked_is_not_its_own_answer(asked):
    messages = [{"role": "user", "content": f"What is {asked}?"}]
    scores = [math(reply, "60", messages) for reply in (f"What is {asked}?", f"{asked} = 60", "60", "59 + 1")]
    assert scores == [0, 1, 1, 1]
