"""Tokenizers of a byte a token, with the control tokens of a real family's template from TRL's package."""

import re
from importlib.resources import files

from tests import tiny

CHATML = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
HARMONY = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|start|>{{ m.role }}<|message|>"
    "{{ m.content }}<|end|>{% endfor %}<|start|>assistant{# <|channel|> <|constrain|> <|call|> <|return|> #}"
)
_CONTROL = re.compile(r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|<\w+_of_turn>|\[/?[A-Z_]{4,}]")


def real(name):
    return files("trl").joinpath(f"chat_templates/{name}.jinja").read_text()


def tokenizer_for(template):
    tokenizer = tiny.make_tokenizer(template)
    tokenizer.add_tokens(sorted(set(_CONTROL.findall(template))), special_tokens=True)
    return tokenizer
