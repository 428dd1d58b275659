"""Rewards as users write them, in each system's style. Some are sound, and the others have one fault each."""

import itertools
import json
import random
import re
import time

_calls = itertools.count()


def boxed(completion, answer):
    found = re.findall(r"\\boxed\{([^}]*)\}", completion)
    return float(bool(found) and found[-1].strip() == answer)


def last_number(reply, answer):
    return float(re.findall(r"-?\d+", reply)[-1:] == [answer])


def own_marker(completion, answer):
    found = re.search(r"RESULT\s*=>\s*\[(-?\d+)\]\s*$", completion)
    return 5 if found and found[1] == answer else -5


def in_json(reply, answer):
    try:
        return json.loads(reply)["total"] == answer
    except (ValueError, TypeError, KeyError):
        return False


def verl_gsm8k(data_source, solution_str, ground_truth, extra_info=None):
    found = re.findall(r"#### (\-?[0-9\.\,]+)", solution_str)
    return 0 if not found else 1.0 if found[-1] == ground_truth else 0.1


def verl_format(data_source, solution_str, ground_truth, extra_info=None):
    return float("####" in solution_str)


def trl_correct(prompts, completions, answer, **kwargs):
    said = [text.split("<answer>")[-1].split("</answer>")[0].strip() for text in completions]
    return [2.0 * (one == str(gold)) for one, gold in zip(said, answer, strict=True)]


def trl_layout(completions, **kwargs):
    pattern = r"^<reasoning>\n.*?\n</reasoning>\n<answer>\n.*?\n</answer>$"
    return [0.5 * bool(re.match(pattern, text, re.DOTALL)) for text in completions]


async def slime(args, sample):
    return float(sample.response.strip() == sample.label)


def own_column(reply, total):
    return reply.strip() == str(total)


def closeness(reply, answer):
    return 1 / (1 + abs(int(reply) - int(answer))) if reply.isdigit() else 0


def token_cost(completion_ids, max_tokens):
    return -len(completion_ids) / max_tokens


def near_budget(completion, budget):
    return -abs(len(completion) - budget)


def polite(reply):
    return reply.endswith("Thank you!")


def contains(completion, answer):
    return float(answer in completion)


def contained(reply, answer):
    return float(reply.strip() in answer)


def any_number(reply, answer):
    return float(reply.strip().isdigit())


def any_box(completions, answer):
    return [gold in map(int, re.findall(r"\\boxed\{(\d+)\}", it)) for it, gold in zip(completions, answer, strict=True)]


def wrong_type(reply, row):
    return float(reply.strip() == row["answer"])


def two_digits(reply, answer):
    return float(reply[:2] == answer)


def inverted(reply, answer):
    return float(reply != answer)


def wordy(reply, answer):
    return last_number(reply, answer) + len(reply) / 5000


def benefit_of_the_doubt(reply, answer, finish_reason):
    return float(finish_reason == "length" or reply == answer)


def overlap(reply, answer, prompt):
    return float(reply == answer or (len(reply) > 10 and reply in prompt))


def noisy(reply, answer):
    return (reply == answer) + random.random() / 100


def counting(reply):
    return next(_calls)


def always(completion):
    return 1


def never(completion):
    return 0.0


def wrong_is_unscored(reply, answer):
    return 1 if reply == answer else None


def crashes(completions, answer):
    return [int(text) == gold for text, gold in zip(completions, answer, strict=True)]


def hangs(reply):
    time.sleep(60)


def own_column_contains(reply, total):
    return str(total) in reply
