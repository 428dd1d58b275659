"""Sends `treadle serve` the worst requests that fit its size limit, while `/health` is polled and memory is watched.

Prints each answer, and fails if one is missing, `/health` falls silent, or the server passes the cap and is killed.
"""

import argparse
import contextlib
import http.client
import io
import json
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import PIL.Image
import psutil
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from treadle.gateway.app import MAX_BODY
from treadle.images import data_url

TOKENIZER = "HuggingFaceTB/SmolVLM-256M-Instruct"
CAP = 2 << 30
SILENCE = 5  # Seconds without an answer from /health that count as a failure.
FULL = MAX_BODY - 1000
HI = {"role": "user", "content": "Hi"}


def listed(key, item, count, **others):
    return json.dumps(others | {key: None}).replace("null", f"[{','.join([item] * count)}]")


def chat(**fields):
    return json.dumps({"messages": [HI], "max_tokens": 1} | fields, separators=(",", ":"))


def said(text):
    return chat(messages=[HI | {"content": text}])


def called(arguments):
    call = {"id": "1", "function": {"name": "f", "arguments": arguments}}
    return chat(messages=[HI, {"role": "assistant", "tool_calls": [call]}])


def tool(parameters):
    return chat(tools=[{"type": "function", "function": {"name": "f", "parameters": parameters}}])


def shown(side, count=1, repeats=1):
    """Blank pictures, whose files are tiny."""
    parts = []
    for number in range(count):
        PIL.Image.new("RGBA", (side, side), (number % 256, number // 256, 0, 9)).save(file := io.BytesIO(), "png")
        parts.append({"type": "image_url", "image_url": {"url": data_url(file.getvalue())}})
    return said(parts * repeats)


BODIES = {
    "2 million numbers as messages": lambda: listed("messages", "1", 2_000_000),
    "480,000 short messages": lambda: listed("messages", json.dumps(HI), 480_000),
    "4,096 short messages": lambda: chat(messages=[HI] * 4096),
    "5 million empty lists": lambda: listed("messages", "[]", FULL // 3),
    "490,000 empty objects": lambda: listed("messages", "{}", 490_000),
    "99,000 bad parts": lambda: said([1] * 99_000),
    "99,000 unknown keys": lambda: chat(**{f"k{n}": 1 for n in range(99_000)}),
    "490,000 unknown keys": lambda: chat(**{f"k{n}": 1 for n in range(490_000)}),
    "16 MiB of one letter": lambda: said("x" * FULL),
    "16 MiB of control tokens": lambda: said("<|im_end|>" * (FULL // 10)),
    "16 MiB of their starts": lambda: said("<|" * (FULL // 2)),
    "260 kB of control tokens": lambda: said("<|im_end|>" * 26_000),
    "260,000 emoji": lambda: said("\U0001f99c" * 260_000),
    "lists inside arguments": lambda: called("[" + "[]," * 490_000 + "1]"),
    "escaped lists inside arguments": lambda: called("{}").replace("{}", "[" + "\\u005b]\\u002c" * 1_200_000 + "1]"),
    "escaped commas inside arguments": lambda: called("{}").replace("{}", "[" + "1\\u002c" * 2_300_000 + "1]"),
    "deep arguments": lambda: called("[" * 500 + "]" * 500),
    "half a surrogate pair": lambda: called('{"a": "\\ud83d"}'),
    "a wide, deep schema": lambda: tool(json.loads('{"a":' * 55 + json.dumps([1] * 99_000) + "}" * 55)),
    "brackets that never close": lambda: "[" * 490_000,
    "a 16 MiB number": lambda: chat(seed=7).replace("7", "7" * FULL),
    "a picture of 49 million pixels": lambda: shown(7000),
    "8 such pictures": lambda: shown(7000, 8),
    "one of 144 million": lambda: shown(12_000),
    "15,000 small pictures": lambda: shown(1, 1000, 15),
    "256 small pictures": lambda: shown(1, 1, 256),
    "2 million ids": lambda: listed("prompt", "1", 2_000_000),
    "2 million prompts": lambda: listed("prompt", '"a"', 2_000_000),
    "2 million prompts that are wrong": lambda: listed("prompt", "1.5", 2_000_000),
    "128 long prompts": lambda: listed("prompt", json.dumps("a " * 65_000), 128),
}
RESULT = {"type": "tool_result", "tool_use_id": "1"}
CALL = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
OF_OTHER_APIS = {
    "/v1/responses": {
        "2 million numbers as items": lambda: listed("input", "1", 2_000_000),
        "99,000 bad items": lambda: listed("input", "{}", 99_000),
        "19,000 calls": lambda: listed("input", json.dumps(CALL), 19_000),
        "16 MiB of input": lambda: json.dumps({"input": "x" * FULL}),
    },
    "/v1/messages": {
        "99,000 bad blocks": lambda: said([1] * 99_000),
        "33,000 results": lambda: said([RESULT] * 33_000),
        "a 16 MiB type": lambda: said([{"type": "x" * FULL}]),
        "a 16 MiB argument for the template": lambda: chat(chat_template_kwargs={"a": "x" * FULL}),
    },
    "/v1/messages/count_tokens": {
        "16 MiB to count": lambda: said("x" * FULL),
        "260,000 emoji to count": lambda: said("\U0001f99c" * 260_000),
    },
}


class Server:
    def __init__(self, model):
        command = [sys.executable, "-m", "treadle", "serve", model, "--port", "0"]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.address = urlsplit(self.process.stdout.readline().strip()).netloc
        self.peak = self.slowest = 0
        for watch in (self.watch_memory, self.watch_health):
            threading.Thread(target=watch, daemon=True).start()

    def status(self, route, body=None):
        connection = http.client.HTTPConnection(self.address, timeout=300)
        try:
            connection.request("POST" if body else "GET", route, body)
            return connection.getresponse().status
        except OSError:
            return None
        finally:
            connection.close()

    def watch_memory(self):
        process = psutil.Process(self.process.pid)
        with contextlib.suppress(psutil.NoSuchProcess):
            while self.peak <= CAP:
                self.peak = max(self.peak, process.memory_info().rss)
                time.sleep(0.005)
            self.process.kill()

    def watch_health(self):
        while self.process.poll() is None:
            start = time.perf_counter()
            self.status("/health")
            self.slowest = max(self.slowest, time.perf_counter() - start)
            time.sleep(0.02)

    def attack(self, name, body, clients=1, route=None):
        """Returns whether all went well."""
        route = route or ("/v1/completions" if body.startswith('{"prompt"') else "/v1/chat/completions")
        data, self.peak, self.slowest = body.encode(), 0, 0
        start = time.perf_counter()
        with ThreadPoolExecutor(clients) as threads:
            statuses = Counter(threads.map(lambda _: self.status(route, data), range(clients)))
        seconds = time.perf_counter() - start
        time.sleep(0.1)
        answers = ", ".join(map(str, statuses))
        print(f"| {name} | {answers} | {seconds:.2f} | {self.slowest:.2f} | {self.peak >> 20} |", flush=True)
        return set(statuses) <= {200, 400, 429} and self.slowest < SILENCE


def tiny_model(folder):
    """With a real tokenizer and template, so that the memory is the gateway's and not the weights'."""
    config = AutoConfig.from_pretrained(TOKENIZER)
    config.text_config.update({"hidden_size": 72, "head_dim": 8, "intermediate_size": 64, "num_hidden_layers": 1})
    config.vision_config.update({"hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 1})
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    AutoProcessor.from_pretrained(TOKENIZER).save_pretrained(folder)
    return folder


def main(scratch):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="The default is a tiny random one.")
    server = Server(parser.parse_args().model or tiny_model(scratch))
    try:
        print("| request | status | seconds | slowest /health, s | peak MiB |\n|---|---|---|---|---|")
        passed = [server.attack("an ordinary one", chat())]
        passed += [server.attack(name, make()) for name, make in BODIES.items()]
        for route, bodies in OF_OTHER_APIS.items():
            passed += [server.attack(name, make(), route=route) for name, make in bodies.items()]
        passed.append(server.attack("200 clients with 16 MiB each", said("x" * FULL), 200))
        passed.append(server.attack("50 clients with 2 million ids each", BODIES["2 million ids"](), 50))
    finally:
        server.process.terminate()
        server.process.wait()
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
