"""Prompts with images, against each family's own processor."""

import functools
import io

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import tiny_vision
from tests.tiny_vision import PLACEHOLDER, parts, picture, saved
from treadle import InputError
from treadle.chat import images as chat_images
from treadle.chat.tokenizer import Written
from treadle.images import ImageLayout, data_url, images_in, open_image, with_placeholders

codec = functools.cache(tiny_vision.codec)
sizes = st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), min_size=1, max_size=2)


def asked(*pieces):
    return [{"role": "user", "content": parts(*pieces)}]


@pytest.mark.parametrize("family", ["idefics3", "gemma3"])
@settings(max_examples=10)
@given(sizes=sizes)
def test_the_ids_are_the_processors(model_of, family, sizes):
    folder, pictures = model_of(family), [picture(0, *size) for size in sizes]
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder, extra_special_tokens=named if family == "gemma3" else {}
    )
    images = transformers.AutoImageProcessor.from_pretrained(folder)
    if family == "gemma3":
        processor = transformers.Gemma3Processor(images, tokenizer, tokenizer.chat_template, image_seq_length=4)
    else:
        processor = transformers.Idefics3Processor(images, tokenizer, 4, tokenizer.chat_template)
    content = [{"type": "text", "text": "See "}, *({"type": "image", "image": it} for it in pictures)]
    expected = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=True, return_dict=True
    )
    assert with_placeholders(codec(folder).encode(asked("See ", *pictures))) == list(expected["input_ids"][0])


@settings(max_examples=20)
@given(sizes=sizes)
def test_qwens_tokens_and_positions_are_the_models_own(model_of, sizes):
    folder, pictures = model_of("qwen2_5_vl"), [picture(0, *size) for size in sizes]
    ids = codec(folder).encode(asked("See ", *pictures, "?"))
    grids = codec(folder).image_reader.processor(pictures, return_tensors="pt")["image_grid_thw"]
    assert [image.tokens for _, image in images_in(ids)] == (grids.prod(1) // 4).tolist()
    tokens = torch.tensor([with_placeholders(ids)])
    positions, _ = stock(folder).model.get_rope_index(tokens, (tokens == PLACEHOLDER).int(), grids)
    np.testing.assert_array_equal(ImageLayout.of(ids).rope, positions[:, 0])


stock = functools.cache(tiny_vision.stock)


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen3_vl"])
def test_a_placeholder_in_text_is_no_image(model_of, family):
    writer = codec(model_of(family))
    placeholder, written = writer.verbatim([PLACEHOLDER]), writer.image_reader.family.written
    said = {"role": "assistant", "content": Written(placeholder + written)}
    ids = writer.encode([*asked(placeholder + written + "{}", picture(0)), said, *asked(picture(1))])
    assert [image.data for _, image in images_in(ids)] == [saved(picture(0)), saved(picture(1))]
    assert ids.count(PLACEHOLDER) == 1 + (written == placeholder)  # The policy's own.


def test_a_template_that_takes_only_parts_is_given_them(model_of, tmp_path):
    (tmp_path / "t").write_text(
        "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    )
    writer = tiny_vision.codec(model_of("idefics3"), template={"chat_template": str(tmp_path / "t")})
    assert writer.render([{"role": "user", "content": "Hi"}]) == "Hi"
    with pytest.raises(InputError, match="writes <image> 0 times, and they have 1 images"):
        writer.encode(asked(picture(0)))


def test_the_processors_settings(model_of):
    def tokens(**image):
        return images_in(tiny_vision.codec(model_of("qwen3_vl"), image=image).encode(asked(picture(0, 16, 16))))[0][
            1
        ].tokens

    assert (tokens(), tokens(max_pixels=64)) == (16, 4)
    with pytest.raises(InputError, match=r"data.image.max_pixel is not .* `?max_pixels"):
        tokens(max_pixel=64)
    with pytest.raises(InputError, match="reads no images"):
        tiny_vision.codec(model_of("llama"), image={"max_pixels": 64})


def turned():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    return saved(picture(0).transpose(PIL.Image.Transpose.ROTATE_90), exif=exif)


@pytest.mark.parametrize(
    "data",
    [turned(), saved(picture(0).convert("RGBA")), saved(picture(0), "webp", lossless=True), saved(picture(0), "bmp")],
)
def test_a_picture_is_read_as_a_viewer_shows_it(data):
    np.testing.assert_array_equal(open_image(data), picture(0))


@pytest.mark.parametrize(
    ("mode", "colour", "shown"), [("RGBA", (0, 0, 0, 0), 255), ("I;16", 257 * 100, 100), ("L", 7, 7), ("1", 1, 255)]
)
def test_any_mode_becomes_rgb(mode, colour, shown):
    assert open_image(saved(PIL.Image.new(mode, (2, 2), colour))).getpixel((0, 0)) == (shown,) * 3


@pytest.mark.parametrize(
    ("url", "message"),
    [
        (data_url(saved(picture(0, 64, 64))[:-2000]), "image 1: it is damaged or cut short"),
        (data_url(b"<svg/>"), "not a file of one of these kinds"),
        (data_url(saved(PIL.Image.new("1", (8000, 8000)))), "more than the limit of 50,000,000 pixels"),
        (data_url(saved(picture(0, 500, 1))), "image processor refuses it"),
        ("data:image/png;base64,A", "base64 cannot be read"),
        ("http://127.0.0.1/a.png", "fetches nothing"),
    ],
    ids=range(6),
)
def test_an_image_that_cannot_be_used(model_of, url, message):
    content = [{"type": "image_url", "image_url": {"url": url}}]
    with pytest.raises(InputError, match=message):
        codec(model_of("qwen3_vl")).encode([{"role": "user", "content": content}])


def test_a_prompt_has_limits(model_of, monkeypatch):
    writer = codec(model_of("qwen3_vl"))
    with pytest.raises(InputError, match="a prompt can have 256 images"):
        writer.encode(asked(*[picture(0)] * 257))
    monkeypatch.setattr(chat_images, "MAX_NEW_PIXELS", 100)
    with pytest.raises(InputError, match="with 100 pixels in all"):
        writer.encode(asked(*map(picture, range(3))))


@settings(max_examples=200)
@given(
    st.sampled_from(["png", "jpeg", "gif", "webp", "tiff", "bmp"]),
    st.integers(0, 200),
    st.binary(min_size=1, max_size=4),
)
def test_a_damaged_file_gives_a_picture_or_a_clear_error(kind, at, noise):
    file = io.BytesIO(saved(picture(0), kind))
    file.seek(at)
    file.write(noise)
    try:
        assert open_image(file.getvalue()).mode == "RGB"
    except InputError as error:
        assert str(error).startswith("it ")
