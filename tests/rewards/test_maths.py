"""The `math` reward, case by case. Each row is a gold answer and what a reply says."""

import json
from decimal import Decimal

import pyarrow as pa
import pytest

from treadle.config.data import Columns
from treadle.data.layouts import answer_of
from treadle.rewards import maths
from treadle.rewards.maths import math


def table(text):
    return [tuple(line.split("  |  ")) for line in text.strip().splitlines()]


SAME = table(r"""
\$45  |  45
\$45  |  \$45
45  |  \$45.00
-\$1,250.50  |  -1250.5
4\pi  |  4pi
4\pi  |  4π
1 005  |  1005
1005  |  1\,005
10,\!080  |  10080
1005  |  1{,}005
1005  |  x = 1,005
25  |  025
42  |  \textbf{42}
42  |  6 \times 7 = 42
6  |  2(3)
6  |  (2)(3)
18  |  3\binom{4}{2}
0.5  |  1/2
\frac12  |  .50
\dfrac{3}{4}  |  \frac 3 4
\frac{1}{3}  |  0.333333
0.333333  |  \frac{1}{3}
-\frac{2}{3}  |  -0.6666667
\frac{11}{21}  |  0.523810
\pi  |  3.1415926
\sqrt{2}  |  1.4142135623730951
0.3333333333333333  |  0.333333
0.30000000000000004  |  0.3
0.3  |  0.1 + 0.2
\frac{1}{3}  |  \frac{1}{3} \approx 0.33
\frac{1}{6}  |  0.1\overline{6}
0.0000002  |  2 \times 10^{-7}
1e-05  |  0.00001
1500  |  1.5E3
100000000000000000000000  |  1e23
\frac{1}{30!}  |  \frac{31}{31!}
2^{-2004}  |  \frac{1}{4^{1002}}
2^{2^{100}}  |  2^{2^{100}}
1024  |  2**10
2\frac{1}{2}  |  2.5
-2.5  |  -2 1/2
2.5  |  2½
\sqrt{8}  |  2sqrt(2)
\sqrt{8}  |  2√2
\sqrt{2}+\sqrt{3}  |  \sqrt{5+2\sqrt{6}}
\frac{1}{2}  |  \cos\frac{\pi}{5}-\cos\frac{2\pi}{5}
3  |  \log_2 8
3  |  \log_2(8)
1+2i  |  2 i + 1
\infty  |  +\infty
50\%  |  0.5
50\%  |  50
0.125  |  12.5%
12.5  |  12.5 percent
\frac{1}{3}  |  33\frac{1}{3}\%
2000000  |  2 million
1000, 200  |  1,000, 200
76^\circ  |  76
76  |  76°
76^{\circ}  |  76 \text{ degrees}
30^\circ, 60^\circ  |  60, 30
\frac{270}7\text{ degrees}  |  \frac{270}{7}
5\text{ cm}  |  5
5\text{ cm}  |  5 centimeters
5\text{ cm}^2  |  5 \text{ square centimeters}
5  |  5m
5  |  5 apples
5  |  5^{\text{th}}
9\pi  |  9\pi \text{ cm}^2
60 \text{ mph}  |  60 \text{ miles per hour}
2m  |  m \cdot 2
m+m  |  2m
101_2  |  101_{2}
52_8  |  52
2:30  |  02:30
\text{4:30 p.m.}  |  4:30 PM
4:30  |  4:30 \text{ pm}
4  |  4:00
1:2  |  2:4
1:2  |  \frac{1}{2}
3:10  |  \frac{3}{10}
1:2:3  |  1 : 2 : 3
(1, 2)  |  \left( 1,2 \right)
(2, 1)  |  2, 1
(2, 1)  |  x=2, y=1
(1,250)  |  (1, 250)
(\frac13, 2, 1)  |  (0.333333, 2, 1)
(-\infty, 0]  |  x \in (-\infty, 0]
(0,1) \cup (2,3)  |  (2,3) \cup (0,1)
[0,2]  |  [0,1] \cup [1,2]
(-\infty,1) \cup (1,\infty)  |  \mathbb{R} \setminus \{1\}
\{1, 2\}  |  2, 1
1, 2  |  2 \text{ and } 1
1, 2  |  x = 1 or x = 2
(1,2), (3,4)  |  (3,4), (1,2)
3 \pm \sqrt{2}  |  3-\sqrt2, 3+\sqrt2
\emptyset  |  \{\}
\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}  |  \begin{bmatrix} 0.5 \\ 2 \end{bmatrix}
(x+1)^2  |  x² + 2x + 1
x^2(x+1)  |  x^3+x^2
\sin^2(x)  |  1-\cos^2 x
x+1  |  1+X
y=3x+1  |  y = 1 + 3x
y=3x+1  |  3x - y + 1 = 0
y=3x+1  |  3x+1
f(x)=2x  |  f(x)=x+x
x=5  |  5
5  |  x=5
x=5  |  x=2+3=5
x>2  |  2<x
x>2  |  2x>4
1<x\le 2  |  2 \geq x > 1
1<x\le 2  |  (1, 2]
B  |  (B)
\text{(C)}  |  C
E  |  \textbf{(E)}
A, C  |  C, A
\text{even}  |  Even
\text{New York}  |  new york
\text{Monday}, \text{Friday}  |  Friday, Monday
""")

DIFFERENT = table(r"""
0.0000002  |  0.0000004
0  |  0.0000001
0.5  |  0.5000001
3.1415926  |  3.1415927
0.12345678901234567  |  0.12345678901234568
\frac{1}{3}  |  0.333
\frac{1}{3}  |  0.333334
\frac{1}{30!}  |  \frac{1}{31!}
2^{-2004}  |  2^{-2005}
e^{-100}  |  e^{-101}
1.6 \times 10^{-19}  |  1.6 \times 10^{-18}
1e-9  |  1e-8
10^{100}  |  10^{100}+1
10^{100}+\sqrt2  |  10^{100}+\sqrt3
100000000000000000000000  |  99999999999999991611392
2^{2^{100}}  |  2^{2^{101}}
\frac{1}{0}  |  \frac{2}{0}
\infty  |  -\infty
7  |  (\sqrt{2}+\sqrt{3}-\sqrt{5+2\sqrt{6}})\pi + 1
(0.0000002, 1)  |  (0.0000004, 1)
x=0.0000002  |  x=0.0000004
\begin{pmatrix} 0.0000002 \end{pmatrix}  |  \begin{pmatrix} 0.0000004 \end{pmatrix}
6  |  1 005
5  |  2 3
5  |  2(3)
23  |  2 3
0.3  |  0.\overline{3}
101_2  |  101_3
1A_{16}  |  A1_{16}
11_2 + 1  |  11_3 + 1
2:30  |  1:15
1:15  |  2:30
2:30  |  \frac{1}{15}
4:30 \text{ a.m.}  |  4:30 \text{ p.m.}
1:2:3  |  1:3:2
2020-01-05  |  2020-05-01
5\text{ cm}  |  5\text{ m}
5\text{ cm}^2  |  5\text{ cm}^3
5 \text{ J}  |  5 \text{ kJ}
3\text{ cm}, 4\text{ cm}  |  3\text{ cm}, 5\text{ cm}
2 \text{ million}  |  2 \text{ billion}
90^\circ  |  90 \text{ radians}
0.5  |  0.5\%
50\%  |  0.5\%
2t  |  2
2m  |  2
2  |  2x
3  |  3\mathrm{i}
a+2c  |  a+2d
x+2h  |  x+2
R-r  |  r-R
(1, 2)  |  (2, 1)
(1, 2)  |  [1, 2]
(1, 2)  |  \{1, 2\}
(1, 2]  |  [1, 2)
x=2, y=1  |  (1, 2)
x=2, y=1  |  x=1, y=2
1, 2  |  1
1  |  1, 2
5  |  5 \text{ or 6}
5  |  5 \text{ or more}
\begin{pmatrix} 1 & 2 \end{pmatrix}  |  \begin{pmatrix} 1 \\ 2 \end{pmatrix}
x=5  |  y=5
2x+y=5  |  5
2+3=5  |  2+4=6
x>2  |  x\ge2
x>2  |  -x>-2
x>2  |  y>2
B  |  C
B  |  B, C
listen  |  silent
""")


@pytest.mark.parametrize(("gold", "given"), SAME)
def test_the_same_answer_in_another_form(gold, given):
    assert math(rf"So it is $\boxed{{{given}}}$.", gold) == 1
    assert math(f"So it is ${given}$.", gold) == 1


@pytest.mark.parametrize(("gold", "given"), DIFFERENT)
def test_another_answer_in_a_like_form(gold, given):
    assert math(rf"\boxed{{{given}}}", gold) == 0
    assert math(f"So it is ${given}$.", gold) == 0
    assert math(rf"\boxed{{{gold}}}", gold) == 1


@pytest.mark.parametrize(
    ("gold", "reply", "score"),
    [
        ("y=3x+1", "Answer: y=3x+1", 1),
        ("y=3x+1", "The line is y = 1 + 3x, as we saw.", 1),
        ("1", "Answer: y=3x+1", 0),
        ("3", "The answer is 3x+1.", 0),
        ("1 005", "1005", 1),
        ("1005", "There are 1 005 of them.", 1),
        ("58", "Total: __58__", 1),
        ("58", "Total: **58**.", 1),
        ("58", "Total: *58*", 1),
        ("58", "Total: _58_", 1),
        ("58", "Total: `58`", 1),
        ("58", "It is 58", 1),
        ("58", "She has 58!", 1),
        ("8", "She has 8!", 1),
        ("120", "There are 5! ways.", 1),
        ("58", "- Total - 58", 1),
        ("58", "Steps:\n- 58 apples", 1),
        ("-58", "Answer: - 58", 1),
        ("58", "It takes a while (58 days).", 1),
        ("58", "It is a 58-minute walk.", 1),
        ("58", "She earns $58/hour.", 1),
        ("58", "She pays $5 for one and $58 a day.", 1),
        ("58", "So 2 bags x 29 = <<2*29=58>>58 sweets.", 1),
        ("58", "First 20 + 9 = 29, and 29 * 2 = 58.", 1),
        ("58", "The answer is 58, since 29 is half of it.", 1),
        ("58", "The final answer is:\n\\[\n58\n\\]\nIt took 3 steps.", 1),
        ("58", "She has 58 M&Ms", 1),
        ("58", "She has 58 T-shirts ✅", 1),
        ("58", "Il y en a 58 au total.", 1),
        ("58 cm", "It is 58 meters.", 0),
        ("58", "She has 58 digits of pi on her mp3 player.", 1),
        ("2000", "She pays $2k a month.", 1),
        (r"\frac{\pi}{2}", "The angle equals pi/2 here.", 1),
        ("58", "答案是58。", 1),
        ("3.5", "Das macht 3,5 Euro.", 1),
        ("2:30", "They meet at 2:30 p.m.", 1),
        ("2", "They meet at 2:30.", 0),
        ("101_2", "It is 101_3 in that base.", 0),
        ("0.00001", "It is about 1e-5 of the mass.", 1),
        ("1, 2", "The roots are $2$ and $1$.", 1),
        ("2", "The roots are $1$ and $2$.", 0),
        ("B", "The answer is (B).", 1),
        ("Paris", "Answer: paris", 1),
        ("", "", 0),
    ],
)
def test_an_answer_outside_a_box(gold, reply, score):
    assert math(reply, gold) == score


@pytest.mark.parametrize(
    ("stored", "gold"),
    [
        (json.loads("0.00001"), "0.00001"),
        (json.loads("1e23"), "100000000000000000000000"),
        (json.loads("-2.5e-9"), "-0.0000000025"),
        (42.0, "42"),
        (-0.0, "0"),
        (10**30 + 1, "1000000000000000000000000000001"),
        (1 / 3, "0.3333333333333333"),
        (pa.scalar(1234.56, pa.float32()).as_py(), "1234.56"),
        (Decimal("1E-7"), "0.0000001"),
        ([1e-5, 2.0, "x"], ["0.00001", "2", "x"]),
        (True, "true"),
    ],
)
def test_a_stored_number_is_written_out(stored, gold):
    assert answer_of({"answer": stored}, Columns()) == gold
    assert math(rf"\boxed{{{gold[0] if isinstance(gold, list) else gold}}}", gold) == 1


HOSTILE = ["9^{9^{9^{9}}}", "2^{10^{10}}", "(10^{9})!", "(x+1)^{10^{9}}", "1e999999999", "1/0", "\x00\ud800"]
HOSTILE += [piece * 10_000 for piece in ("9", "(", "{", "$", "\\[", "1,", "1 ", " ", "*", ".", "a", "sqrt(", "\\text{")]
HOSTILE += [piece * 3000 + "\nx" for piece in ("#### 1. ", "answer ", "\\begin{", "1=", "<<", "- ", "1 or ")]


@pytest.mark.parametrize("given", HOSTILE, ids=lambda text: ascii(text[:14]))
def test_a_hostile_reply_scores_0_without_meeting_the_deadline(given, monkeypatch, caplog):
    monkeypatch.setattr(maths, "SECONDS", 60)
    assert [math(reply, "42") for reply in (given, f"Answer: {given}", rf"\boxed{{{given}}}")] == [0, 0, 0]
    assert not caplog.records


def test_what_cannot_be_worked_out_in_time_scores_0_with_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(maths, "SECONDS", 1)
    assert math(r"\boxed{\binom{1000000000}{500000000}}", "42") == 0
    assert "could not work out in 1 seconds" in caplog.text
