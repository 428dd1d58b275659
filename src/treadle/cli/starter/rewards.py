"""A reward is a function that names what it needs: `reply`, `answer`, `prompt`, any column of the data, and more."""


def one_word(reply: str) -> float:
    return float(len(reply.split()) == 1)
