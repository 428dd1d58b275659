"""Answers as SGLang would, but never loads a weight, and goes wrong as `--fault` says.

Its reply also has what vLLM's would, and each body is added to the file `--record`.
"""

import argparse
import json
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
for flag in ("--port", "--config", "--fault", "--record"):
    parser.add_argument(flag)
options = parser.parse_known_args()[0]
print(f"Starting with {Path(options.config).read_text()} and {sys.argv}")
if options.fault == "dies":
    sys.exit("Out of memory while loading.")
if options.fault == "hangs":
    time.sleep(1000)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply({"loads": []})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if options.fault == "refuses" and "update_weights" in self.path:
            return self.reply({"success": False, "message": "No such loader."})
        if options.fault == "crashes" and "update_weights" in self.path:
            print("Segmentation fault")
            return self.connection.close()
        if options.record:
            with Path(options.record).open("a") as file:
                file.write(json.dumps(body) + "\n")
        count = len(body.get("input_ids") or body.get("token_ids", ())) + (options.fault == "miscounts")
        scored = [[-1.0]] * (count - body.get("logprob_start_len", 0))
        facts = {"prompt_tokens": count, "input_token_logprobs": scored}
        facts |= {"output_token_logprobs": [[-1.0]], "finish_reason": {"type": "length"}}
        choice = {"token_ids": [7], "logprobs": {"content": [{"logprob": -1.0}]}, "finish_reason": "length"}
        vllm = {"choices": [choice], "usage": facts, "prompt_logprobs": [{"7": {"logprob": -1.0}}] * count}
        return self.reply({"meta_info": facts, "output_ids": [7], **vllm})

    def reply(self, body):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


ThreadingHTTPServer.request_queue_size = 64
ThreadingHTTPServer(("127.0.0.1", int(options.port)), Handler).serve_forever()
