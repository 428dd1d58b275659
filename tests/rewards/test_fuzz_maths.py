"""Over generated answers of every form: one matches itself, and no longer with a digit, sign or exponent changed."""

import re

import pytest
from hypothesis import strategies as st

from tests.fuzzing import fuzz
from treadle.rewards.maths import math

# Each # is a digit from 2 to 7, each ~ is a sign, and any one of them decides the value.
FORMS = r"""
~###
~#,###,###
~# ###
~##,\!###
~#.##
~0.000000#
~#.########
~########################
~#.#e~#
~#.# \times 10^{~##}
~\frac{#}{##}
~#/##
~#\frac{#}{9}
~0.#\overline{#}
~\frac{1}{##!}
~#^{~###}
~#\sqrt{#}
~\frac{#\pi}{#}
~#e^{~##}
~\log_{#} 11
~# ~ #i
~\$##.##
~##\%
~#.#\%
~##^\circ
~## \text{ cm}^#
~#.# kg
~# million
1#1_#
#A_{1#}
#:1#
#:0# \text{ p.m.}
#:#
1:#:#
20##-0#-1#
(~#, ~#)
(~#, ~0.000000#, ~#)
[~#, 1#)
(-\infty, ~#] \cup (1#, \infty)
\{~#, ~1#, ~2#\}
~#, ~1#
~# \pm \sqrt{#}
\begin{pmatrix} ~# & ~# \\ ~# & ~\frac{1}{#} \end{pmatrix}
~#x^# ~ #x ~ #
~#a ~ #t
\frac{x ~ #}{x^# ~ 1}
x_# ~ #
x = ~#
y=~#x~#
~#x ~ #y ~ # = 0
x = ~#, y = ~#
x \le ~#
~# < x < 1#
\text{Room ##}
""".strip().splitlines()
REPLIES = [
    r"\boxed{@}",
    r"So it is $\boxed{@}$.",
    "@",
    "Answer: @",
    "#### @",
    "The answer is $@$.",
    "So **@** wins.",
]
CHOICES = {"#": "234567", "~": "+-"}


@st.composite
def gold_and_changed(draw, form):
    gold = [draw(st.sampled_from(CHOICES[mark])) if mark in CHOICES else mark for mark in form]
    at = draw(st.sampled_from([at for at, mark in enumerate(form) if mark in CHOICES]))
    other = draw(st.sampled_from(CHOICES[form[at]].replace(gold[at], "")))
    texts = "".join(gold), "".join([*gold[:at], other, *gold[at + 1 :]])
    return [re.sub(r"(^|[{(\[=e]|[,=&\\e}] )\+", r"\1", text) for text in texts]


@pytest.mark.parametrize("form", FORMS)
@fuzz(st.data(), quick=4)
def test_an_answer_matches_itself_and_not_one_that_is_changed(form, data):
    gold, changed = data.draw(gold_and_changed(form))
    assert [reply for reply in REPLIES if math(reply.replace("@", gold), gold) != 1] == []
    assert math(data.draw(st.sampled_from(REPLIES)).replace("@", changed), gold) == 0


PIECES = r"1 0 25 .5 x e i - + = < , : _ ^ ! / ( ) [ ] \{ \} $ \% \pi \frac{1}{2} \sqrt{2} \text{cm} ^\circ \infty or"
SOUP = st.lists(st.sampled_from([*PIECES.split(), " "]), max_size=8).map("".join)


@fuzz(SOUP, SOUP)
def test_any_gold_answer_matches_itself(start, end):
    gold = f"{start}7{end}"
    assert math(gold, gold) == math(rf"\boxed{{{gold}}}", gold) == 1


@fuzz(SOUP | st.text(), SOUP | st.text(), st.sampled_from(REPLIES))
def test_any_reply_gets_a_score(gold, given, reply):
    assert math(reply.replace("@", given), gold) in (0, 1)
