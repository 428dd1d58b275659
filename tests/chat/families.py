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
# TRL's package lacks Kimi's. This one follows the format that Moonshot documents for K2.
KIMI = (
    "{% if tools %}<|im_system|>tool_declare<|im_middle|>{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}{{ {'user': '<|im_user|>', 'assistant': '<|im_assistant|>'}[m.role] or '<|im_system|>' }}"
    "{{ m.role }}<|im_middle|>{% if m.role == 'tool' %}## Return of {{ m.tool_call_id }}\n{% endif %}{{ m.content }}"
    "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for call in m.tool_calls %}<|tool_call_begin|>{{ call.id }}"
    "<|tool_call_argument_begin|>{{ call.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
    "<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}"
)
_CONTROL = re.compile(
    r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|<\w+_of_turn>|\[/?[A-Z_]{4,}]|<\|\"\|>|\uff5cDSML\uff5c"
)


def real(name):
    return files("trl").joinpath(f"chat_templates/{name}.jinja").read_text()


def tokenizer_for(template, special=True):
    tokenizer = tiny.make_tokenizer(template)
    tokenizer.add_tokens(sorted(set(_CONTROL.findall(template))), special_tokens=special)
    return tokenizer
