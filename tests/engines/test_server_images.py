"""What servers are sent for images, as a fake one receives it."""

import asyncio
import base64
import contextlib
import json
import socket
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import msgpack
import numpy as np
import pytest
import safetensors.torch
import torch
from transformers import AutoImageProcessor

from tests import tiny, tiny_vision
from tests.engines.test_contract import SHORT
from tests.processes import eventually
from tests.tiny_vision import PLACEHOLDER, parts, picture
from treadle import InputError, RunError
from treadle.config import load_config
from treadle.engines.servers import pixels
from treadle.engines.servers.api import HttpClient, Launch
from treadle.engines.servers.server import SERVER_APIS
from treadle.images import ImageToken, images_in, with_placeholders
from treadle.launch.inputs import Lengths
from treadle.launch.specs import engine_spec
from treadle.model.loading import find_model
from treadle.weight_sync.driver import make_probe

EACH = pytest.mark.parametrize("engine", ["sglang", "vllm"])


@contextlib.contextmanager
def fake_server(folder, fault="none"):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    script, record = Path(__file__).with_name("fake_server.py"), folder / "bodies"
    flags = ["--port", str(port), "--config", "/dev/null", "--record", record, "--fault", fault]

    def listens():
        with socket.socket() as link:
            return not link.connect_ex(("127.0.0.1", port))

    def bodies():
        lines = record.read_text().splitlines()
        record.unlink()
        return list(map(json.loads, lines))

    with subprocess.Popen([sys.executable, "-S", script, *flags]) as process:
        try:
            eventually(listens)
            yield SimpleNamespace(http=HttpClient(f"http://127.0.0.1:{port}", "", 60), bodies=bodies)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with fake_server(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    families = ("qwen2_5_vl", "idefics3", "gemma3")
    return {it: tiny_vision.save_model(tmp_path_factory.mktemp(it), it) for it in families}


def api_of(server, engine, model, *overrides, cuda=True):
    config = {"model": model, "data": {"train": "unread"}, "rewards": "f1"}
    spec = engine_spec(
        load_config(config, [f"rollout.engine={engine}", *overrides]), "rollout", Lengths(999, 999), True
    )
    return SERVER_APIS[engine](server.http, Launch(spec, find_model(model), "float32", cuda))


def prompt(model, *pieces, **settings):
    return tiny_vision.codec(model, image=settings).encode([{"role": "user", "content": parts(*pieces)}])


def generate(api, *contexts):
    async def together():
        return await asyncio.gather(*(api.generate("name", replace(SHORT, context=it)) for it in contexts))

    return asyncio.run(together())


def read(body):
    """The ids, and for each image its key, the positions of its tokens and its pixel values."""
    if "image_data" in body:
        layout, *texts = body["image_data"]
        images = json.loads(layout)["images"]
        tensors = [safetensors.torch.load(base64.b64decode(text))["pixel_values"] for text in texts]
        places = [list(range(first, last + 1)) for _, first, last in images]
        return body["input_ids"], [key for key, _, _ in images], places, tensors
    features, places, tensors = {name: it["image"] for name, it in body["features"].items()}, [], []
    for span, text in zip(features["mm_placeholders"], features["kwargs_data"], strict=True):
        places.append((span["offset"] + np.flatnonzero(span["is_embed"] or [True] * span["length"])).tolist())
        dtype, shape, raw = msgpack.unpackb(base64.b64decode(text))["pixel_values"]["data"]
        tensors.append(torch.tensor(np.frombuffer(raw.data, dtype).reshape(shape)))
    return body["token_ids"], features["mm_hashes"], places, tensors


@pytest.mark.parametrize(
    ("engine", "family", "settings"),
    [
        ("sglang", "qwen2_5_vl", {"min_pixels": 16, "max_pixels": 64}),
        ("vllm", "qwen2_5_vl", {"min_pixels": 16, "max_pixels": 64}),
        ("vllm", "idefics3", {}),
        ("vllm", "gemma3", {"do_normalize": False}),
    ],
)
def test_a_server_gets_our_ids_and_pixels_and_no_sampled_placeholder_is_an_image(
    server, models, engine, family, settings
):
    model, pictures = models[family], [picture(0), picture(1, 8, 16)]
    context = (*prompt(model, pictures[0], **settings), PLACEHOLDER, *prompt(model, pictures[1], **settings))
    api = api_of(server, engine, model)
    (turn,) = generate(api, context)
    asyncio.run(api.score(context, (7,), 0))
    assert images_in(turn.context) == images_in(context)
    stock = AutoImageProcessor.from_pretrained(model, backend="pil", **settings)
    for body, more in zip(server.bodies(), [[], [7]], strict=True):
        ids, _, places, tensors = read(body)
        assert ids == [*with_placeholders(context), *more]
        assert places == [
            [at for at, it in enumerate(context) if it == ImageToken(image)] for _, image in images_in(context)
        ]
        for ours, image in zip(tensors, pictures, strict=True):
            assert ours.flatten().equal(stock(image, return_tensors="pt")["pixel_values"].flatten())


@EACH
def test_an_images_key_tells_its_file_and_the_processors_settings(server, models, engine):
    model, keys = models["qwen2_5_vl"], []
    for seed, settings in [(0, {}), (0, {}), (1, {}), (0, {"do_normalize": False})]:
        generate(api_of(server, engine, model), prompt(model, picture(seed), **settings))
        keys += read(*server.bodies())[1]
    assert keys[0] == keys[1] and len(set(keys)) == 3


def test_an_image_is_encoded_once_for_its_group_while_the_loop_goes_on(server, models, monkeypatch):
    model, calls, released = models["qwen2_5_vl"], [], threading.Event()
    api, inputs = api_of(server, "vllm", model), pixels._tower_inputs
    context = prompt(model, *map(picture, range(pixels.KEPT + 2)))

    def held(image, dtype):
        calls.append(image.name)
        assert released.wait(30)
        return inputs(image, dtype)

    async def play():
        group = asyncio.gather(*(api.generate("name", replace(SHORT, context=context)) for _ in range(3)))
        await api.generate("text", SHORT)
        released.set()
        await group

    monkeypatch.setattr(pixels, "_tower_inputs", held)
    asyncio.run(play())
    assert ["features" in body for body in server.bodies()] == [False, True, True, True]
    assert len(calls) == len(set(calls)) == pixels.KEPT + 2


@EACH
def test_a_prompt_that_the_server_counts_otherwise_is_an_error(tmp_path, models, engine):
    context = prompt(models["qwen2_5_vl"], picture(0))
    with fake_server(tmp_path, "miscounts") as server:
        api = api_of(server, engine, models["qwen2_5_vl"])
        with pytest.raises(RunError, match=f"read a prompt of {len(context)} tokens as {len(context) + 1}"):
            generate(api, context)
        with pytest.raises(RunError, match="read a prompt of"):
            asyncio.run(api.score(context, (7,), 0))


@pytest.mark.parametrize(
    ("engine", "family", "options", "message"),
    [
        ("sglang", "gemma3", [], "Gemma 3's images causally.*Use vllm or builtin"),
        ("sglang", "idefics3", [], "idefics3 models through transformers"),
        ("sglang", "qwen2_5_vl", ["rollout.urls=http://127.0.0.1:1"], "only a server that Treadle launches"),
        ("vllm", "gemma3", [], "on a CPU it masks.*Use builtin"),
    ],
)
def test_images_that_a_server_would_misread_are_refused_and_text_is_not(
    server, models, engine, family, options, message
):
    api = api_of(server, engine, models[family], *options, cuda=False)
    with pytest.raises(InputError, match=f"rollout.engine is {engine}, and a prompt has an image: .*{message}"):
        generate(api, prompt(models[family], picture(0)))
    generate(api, prompt(models[family], "Text."))
    assert len(server.bodies()) == 1


def test_a_text_model_is_given_no_image(server, models, tmp_path):
    with pytest.raises(InputError, match="reads none"):
        generate(api_of(server, "vllm", tiny.save_model(tmp_path, "llama")), prompt(models["qwen2_5_vl"], picture(0)))


def test_the_probe_of_a_sync_has_the_prompts_last_image(models):
    context = prompt(models["idefics3"], picture(0), "Some text.", picture(1))
    learner = SimpleNamespace(score=lambda turns, _: SimpleNamespace(logprob=np.zeros(len(turns[0].ids))))
    probe = make_probe(learner, context)()
    assert images_in(probe.context + probe.ids) == [(0, images_in(context)[-1][1])]
