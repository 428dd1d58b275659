"""Images in prompts: how each family of models writes one as text, and how that text becomes the image's tokens."""

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from treadle.errors import InputError, suggest, summary
from treadle.images import MAX_PIXELS, Image, ImageToken, decode, from_data_url
from treadle.records import Ids, Message

MAX_IMAGES = 256  # In a prompt.
MAX_NEW_PIXELS = 4 * MAX_PIXELS  # In all of a prompt's images that its conversation has not had before.
# Halves of surrogate pairs, which no valid text holds.
TAG = re.compile("\udffe(\\d+)\udffe")  # Stands for the image of that number.
_HIDDEN = "\udffd"


class Shape(NamedTuple):
    text: str  # What the model reads, with `{}` for each of the image's tokens.
    columns: int = 0


def _qwen(config: Any, processor: Any, width: int, height: int) -> Shape:
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    side = processor.patch_size * processor.merge_size
    if processor.do_resize:
        height, width = smart_resize(height, width, side, processor.size.shortest_edge, processor.size.longest_edge)
    return Shape("{}" * (height // side) * (width // side), width // side)


def _gemma(config: Any, processor: Any, width: int, height: int) -> Shape:
    if processor.do_pan_and_scan:
        raise InputError("Gemma's do_pan_and_scan is not supported. Set data.image.do_pan_and_scan=false.")
    return Shape("\n\n<start_of_image>" + "{}" * config.mm_tokens_per_image + "<end_of_image>\n\n")


def _smol(config: Any, processor: Any, width: int, height: int) -> Shape:
    """A large picture is cut into tiles, which come before the whole."""
    tower, edge = config.vision_config, "<fake_token_around_image>"
    if processor.max_image_size["longest_edge"] != tower.image_size:
        raise InputError(f"the image processor's max_image_size must be the tower's own, {tower.image_size}.")
    tile = "{}" * ((tower.image_size // tower.patch_size) ** 2 // config.scale_factor**2)
    _, rows, columns = processor.get_number_of_image_patches(height, width, {})
    lines = ["".join(f"{edge}<row_{r + 1}_col_{c + 1}>{tile}" for c in range(columns)) + "\n" for r in range(rows)]
    return Shape("".join(lines) + "\n" * bool(lines) + f"{edge}<global-img>{tile}{edge}")


@dataclass(frozen=True)
class ImageFamily:
    written: str  # What its chat template writes for an image.
    shape: Callable[[Any, Any, int, int], Shape]
    bidirectional: bool = False


_QWENS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
FAMILIES = dict.fromkeys(_QWENS, ImageFamily("<|image_pad|>", _qwen))
FAMILIES |= dict.fromkeys(("idefics3", "smolvlm"), ImageFamily("<image>", _smol))
FAMILIES["gemma3"] = ImageFamily("<start_of_image>", _gemma, bidirectional=True)


class ImageReader:
    """For one model. Its image processor is loaded when the first image comes."""

    def __init__(self, config: Any, load: Callable[..., Any], settings: Mapping[str, Any]) -> None:
        """`config` is the whole model's, and `settings` are `data.image`."""
        self.family, self.placeholder = FAMILIES[config.model_type], config.image_token_id
        self._config, self._load, self._settings = config, load, settings
        if settings:
            known = self._load().valid_kwargs.__annotations__
            if unknown := min(settings.keys() - known, default=None):
                raise InputError(f"data.image.{unknown} is not the image processor's. {suggest(unknown, known)}")

    @functools.cached_property
    def processor(self) -> Any:
        return self._load(**self._settings)

    @property
    def settings(self) -> dict[str, Any]:
        """All of the processor's, as its file has them."""
        return json.loads(self.processor.to_json_string())

    def read(self, data: bytes, width: int, height: int) -> tuple[ImageToken, str]:
        """The image's token, and its `Shape.text`."""
        processor = self.processor
        try:
            text, columns = self.family.shape(self._config, processor, width, height)
        except InputError:
            raise
        except Exception as error:  # Such as a shape that is too narrow, or a setting of the wrong type.
            raise InputError(f"the model's image processor refuses it. {summary(error)}") from None
        image = Image(data, processor, self.placeholder, text.count("{}"), columns, self.family.bidirectional)
        return ImageToken(image), text


class PromptImages:
    """The images of one prompt or conversation. In its text, each has a `TAG` just before its first token."""

    def __init__(self, reader: ImageReader | None, tokenizer: Any) -> None:
        self._reader, self._tokenizer = reader, tokenizer
        self._numbers: dict[str, int] = {}  # By URL.
        self._read: list[tuple[ImageToken, str]] = []
        self._count = self._pixels = 0

    def tagged(self, messages: Sequence[Message]) -> list[Message]:
        """Content that is a list of parts, as OpenAI's API has them, becomes text."""
        self._count = self._pixels = 0
        return [
            it | {"content": "".join(map(self._as_text, it["content"]))} if isinstance(it.get("content"), list) else it
            for it in messages
        ]

    def rendered(self, messages: Sequence[Message], template: Callable[[Sequence[Message]], str]) -> str:
        """Of tagged messages. The template places each image, and a placeholder that the policy wrote is no image."""
        if not (self._count and self._reader):
            return template(messages)
        numbers = [int(number) for message in messages for number in TAG.findall(message["content"])]
        written = self._reader.family.written
        hidden = [it | {"content": it["content"].replace(written, _HIDDEN)} for it in messages]
        first, *rest = template([as_parts(it) if TAG.search(it["content"]) else it for it in hidden]).split(written)
        if len(rest) != len(numbers):
            raise InputError(f"it writes {written} {len(rest)} times, and they have {len(numbers)} images.")
        pieces = (self._spelt(number) + after for number, after in zip(numbers, rest, strict=True))
        return (first + "".join(pieces)).replace(_HIDDEN, written)

    def placed(self, number: int, ids: Ids) -> Ids:
        """The ids of the text after an image's tag, with the image in the place of its placeholders."""
        token = self._read[number][0]
        own = set([at for at, it in enumerate(ids) if it == token.image.placeholder][: token.image.tokens])
        if len(own) < token.image.tokens:
            raise InputError(f"the tokenizer has no token of its own for images, at id {token.image.placeholder}.")
        return tuple(token if at in own else it for at, it in enumerate(ids))

    def _as_text(self, part: Mapping[str, Any]) -> str:
        if part["type"] == "text":
            return part["text"]
        if self._reader is None:
            raise InputError(f"this prompt has an image, but the model reads none. These do: {', '.join(FAMILIES)}.")
        self._count += 1
        if self._count > MAX_IMAGES or self._pixels > MAX_NEW_PIXELS:
            raise InputError(f"a prompt can have {MAX_IMAGES} images, with {MAX_NEW_PIXELS:,} pixels in all.")
        url = part["image_url"]["url"]
        if url not in self._numbers:
            try:
                data = from_data_url(url)
                width, height = decode(data).size
                self._read.append(self._reader.read(data, width, height))
            except InputError as error:
                raise InputError(f"image {self._count}: {error}") from None
            self._numbers[url] = len(self._read) - 1
            self._pixels += width * height
        return f"\udffe{self._numbers[url]}\udffe"

    def _spelt(self, number: int) -> str:
        token, text = self._read[number]
        placeholder = self._tokenizer.convert_ids_to_tokens(token.image.placeholder) or ""
        return text.replace("{}", f"\udffe{number}\udffe{{}}", 1).replace("{}", placeholder)


def as_parts(message: Message) -> Message:
    """A tagged message as transformers' templates take one."""
    if not isinstance(message["content"], str):
        return message
    first, *rest = ({"type": "text", "text": text} for text in TAG.split(message["content"])[::2])
    parts = [first, *(part for text in rest for part in ({"type": "image"}, text))]
    return message | {"content": [part for part in parts if part.get("text") != ""] or [first]}
