"""llama.cpp's side of the workload `generate`: its server on loopback, with fp32 weights and an fp32 KV cache."""

import contextlib
import json
import os
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import psutil
import torch
import workloads
from transformers import AutoModelForCausalLM, AutoTokenizer

WORKLOAD = workloads.WORKLOADS["generate"]
SLOTS = WORKLOAD.prompts * WORKLOAD.samples
SAMPLING = {"temperature": 1, "samplers": ["temperature"], "top_k": 0, "ignore_eos": True, "return_tokens": True}
CHECKED = 16  # Greedy tokens of each prompt.


def convert(model, tokenizer, file):
    """To GGUF. Only the Llama architecture with plain RoPE and a byte-level BPE is written correctly."""
    config, writer = model.config, gguf.GGUFWriter(file, "llama")
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise SystemExit("llama.cpp's side takes only a model of the Llama architecture, with plain RoPE.")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")  # It is given ids, so it never splits a text.
    pieces = tokenizer.convert_ids_to_tokens(range(config.vocab_size))
    writer.add_token_list([piece or f"[PAD{at}]" for at, piece in enumerate(pieces)])
    # The server fails on a reply that is not UTF-8, so parts of characters are control tokens, which have no text.
    texts, kinds = tokenizer.batch_decode([[at] for at in range(config.vocab_size)]), gguf.TokenType
    writer.add_token_types([kinds.CONTROL if "\ufffd" in text else kinds.NORMAL for text in texts])
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in model.named_parameters():
        if ".q_proj." in name or ".k_proj." in name:  # Its RoPE turns neighbours, and transformers' a head's halves.
            tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), tensor.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    def __init__(self, options, rows, folder):
        self._program, self._model, self._log = options.llama_server, Path(folder, "model.gguf"), Path(folder, "log")
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        convert(model, tokenizer, self._model)
        self._steps = [workloads.requests(rows, step, tokenizer) for step in range(options.steps)]
        with self._serving(["--flash-attn", "off", "--verbosity", "4"]):  # The log then names the build.
            self._check(model)

    def build(self):
        """The instruction sets that it was compiled for, as it lists them."""
        line = next(line for line in self._log.read_text(errors="replace").splitlines() if "system_info" in line)
        return [part.split(":")[-1].split("=")[0].strip() for part in line.split("|")[1:] if "= 1" in part]

    def generate(self, flags):
        """The seconds and the tokens of every step, and the server's memory."""
        seconds, tokens = [], []
        with self._serving(flags) as server:
            for requests in self._steps:
                start = time.perf_counter()
                lengths = [len(ids) for ids in self._sample(requests)]
                seconds.append(time.perf_counter() - start)
                assert lengths == [size for _, size in requests]
                tokens.append(sum(lengths))
            return seconds, tokens, psutil.Process(server.pid).memory_info().rss

    def _check(self, model):
        """With the same calls as the timed ones. Each token must be transformers' most likely one after the others."""
        requests = [(ids, CHECKED) for ids, _ in self._steps[0]]
        made = self._sample(requests, temperature=0, ignore_eos=False)
        for ids, reply in {(tuple(ids), tuple(reply)) for (ids, _), reply in zip(requests, made, strict=True)}:
            with torch.no_grad():
                logits = model(torch.tensor([ids + reply[:-1]]), logits_to_keep=len(reply)).logits[0]
            if tuple(logits.argmax(-1).tolist()) != reply:
                raise SystemExit("llama.cpp's greedy tokens are not those of transformers.")

    def _sample(self, requests, **changes):
        """Each prompt is computed once, and its cache copied to its samples' slots. The server's own copies of a
        request would do that too, but they all have one length.
        """

        def prefill(slot):
            self._ask("completion", prompt=requests[slot][0][:-1], id_slot=slot, n_predict=1, temperature=0)
            self._ask(f"slots/{slot}?action=save", filename=f"prompt{slot}")
            for other in range(slot + 1, slot + WORKLOAD.samples):
                self._ask(f"slots/{other}?action=restore", filename=f"prompt{slot}")

        def decode(slot):
            ids, size = requests[slot]
            reply = self._ask("completion", prompt=ids, id_slot=slot, n_predict=size, **SAMPLING | changes)
            assert reply["timings"]["prompt_n"] == 1, "It computed a prompt again."
            return reply["tokens"]

        with ThreadPoolExecutor(SLOTS) as pool:
            list(pool.map(prefill, range(0, SLOTS, WORKLOAD.samples)))
            return list(pool.map(decode, range(SLOTS)))

    def _ask(self, path, **body):
        request = urllib.request.Request(f"{self._url}/{path}", json.dumps(body).encode() if body else None)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=3600) as reply:
            return json.load(reply)

    @contextlib.contextmanager
    def _serving(self, flags):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self._url, longest = f"http://127.0.0.1:{port}", max(len(ids) + size for it in self._steps for ids, size in it)
        room = 256 * (longest // 256 + 1)  # It sizes a slot's cache in such steps.
        settings = (
            f"--host 127.0.0.1 --port {port} --offline --no-webui --device none --threads {torch.get_num_threads()} "
            f"--parallel {SLOTS} --threads-http {SLOTS + 2} --ctx-size {SLOTS * room} --cont-batching "
            "--cache-type-k f32 --cache-type-v f32 --cache-ram 0"
        )
        command = [
            self._program,
            "--model",
            self._model,
            "--slot-save-path",
            self._model.parent,
            *settings.split(),
            *flags,
        ]
        plain = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
        with self._log.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log, env=plain) as server:
            try:
                while not self._ready():
                    if server.poll() is not None:
                        raise SystemExit(f"llama.cpp's server ended: {self._log.read_text(errors='replace')[-1000:]}")
                    time.sleep(0.2)
                yield server
            finally:
                server.kill()

    def _ready(self):
        with contextlib.suppress(OSError):
            return self._ask("health")
        return False
