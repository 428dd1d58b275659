"""A reward behind HTTP. The request has slime's fields, so a server that was written for slime works."""

import json
import os
import re
import urllib.error
import urllib.request
from typing import Any

from treadle.errors import InputError

KEY = "TREADLE_REWARD_KEY"
MAX_REPLY = 1 << 20


class Remote:
    def __init__(self, url: str) -> None:
        if not re.fullmatch(r"https?://[^\s/@?#]+([/?]\S*)?", url):
            raise InputError(f"a URL should be like http://host:8000/score. A key goes in {KEY}.")
        if not re.fullmatch(r"[!-~]*", key := os.environ.get(KEY, "").strip()):
            raise InputError(f"{KEY} has a space, or a character that is not ASCII.")
        self._url = url
        self._headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {key}"} if key else {})}
        self._opener = urllib.request.OpenerDirector()  # It has no proxy, and no redirect can carry the key away.
        self._opener.add_handler(urllib.request.HTTPHandler())
        self._opener.add_handler(urllib.request.HTTPSHandler())

    def __call__(self, prompt: str, completion: str, row: Any, answer: Any = None) -> Any:
        body = {"prompt": prompt, "response": completion, "label": answer, "row": row}
        request = urllib.request.Request(self._url, json.dumps(body).encode(), self._headers)
        with self._opener.open(request) as response:
            text = response.read(MAX_REPLY).decode(errors="replace")
        if response.status != 200:
            raise RuntimeError(f"{self._url} answered {response.status}: {text[:1000]}")
        return json.loads(text)
