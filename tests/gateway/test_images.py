"""Images at the gateway, through the real `openai` client."""

import asyncio
import socket

import openai
import pytest

from tests import tiny_vision
from tests.gateway.scripted import Scripted
from tests.tiny_vision import parts, picture, saved
from treadle.images import images_in
from treadle.rollout.entry_points import load

ASKED = [{"role": "user", "content": parts("What is ", picture(0), "?")}]


@pytest.fixture(scope="module")
def gateway(model_of):
    with Scripted(
        codec=tiny_vision.codec(model_of("qwen3_vl")),
    ) as gateway:
        gateway.say("Noise.")
        yield gateway


def test_a_data_url_makes_the_prompt_that_a_row_does(gateway):
    reply = gateway.client().chat.completions.create(model="m", messages=ASKED)
    assert gateway.context == gateway.codec.encode(ASKED) and reply.usage.prompt_tokens == len(gateway.context)


def test_the_same_words_with_another_picture_are_another_conversation(gateway):
    _, client = gateway.episode()
    for seed in range(2):
        messages = [{"role": "user", "content": parts(picture(seed))}, {"role": "assistant", "content": "Noise."}]
        client.chat.completions.create(model="m", messages=messages[:1])
        client.chat.completions.create(model="m", messages=[*messages, {"role": "user", "content": "Sure?"}])
        assert [image.data for _, image in images_in(gateway.context)] == [saved(picture(seed))]


def test_nothing_is_fetched_or_read_from_disk(gateway, tmp_path):
    picture(0).save(path := tmp_path / "a.png")
    with socket.create_server(("127.0.0.1", 0)) as server:
        for url in (f"http://127.0.0.1:{server.getsockname()[1]}/a.png", str(path), path.as_uri()):
            content = [{"type": "image_url", "image_url": {"url": url}}]
            with pytest.raises(openai.BadRequestError, match="not a data URL"):
                gateway.client().chat.completions.create(model="m", messages=[{"role": "user", "content": content}])
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_tool_can_return_a_picture(model_of):
    def look() -> object:
        return ["Here:", picture(5)]

    with Scripted(codec=tiny_vision.codec(model_of("qwen3_vl"))) as gateway:
        gateway.say('<tool_call>{"name": "look", "arguments": {}}</tool_call>')
        gateway.episode(turns=2)
        asyncio.run(load("tools", [(look, {})], True)[0]({}, ASKED[:], gateway.url, "episode-one"))
    assert [image.data for _, image in images_in(gateway.context)] == [saved(picture(0)), saved(picture(5))]
    assert "<tool_response>\nHere:<|vision_start|><|image_pad|>" in gateway.codec.verbatim(gateway.context)
