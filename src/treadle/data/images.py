"""The images of a row, wherever TRL, verl and ms-swift keep them. Each becomes a data URL in a message's parts."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from treadle.errors import InputError
from treadle.images import MAX_BYTES, data_url
from treadle.records import Message
from treadle.system.urls import Location, Url, is_url

Part = dict[str, Any]
_TAGS = re.compile(r"(<image>|<img>[^<>\s]+</img>)")
_KEYS = ("bytes", "image", "image_url", "url", "path")  # Of an object that holds an image.
_BARE_BASE64 = re.compile(r"(iVBOR|/9j/|R0lGO|UklGR)[\w+/=\s]{40,}")  # Of a PNG, JPEG, GIF or WebP file.


def folder_of(file: str) -> Location:
    return Url.parse(file.partition("?")[0].rpartition("/")[0]) if is_url(file) else Path(file).expanduser().parent


def with_images(messages: Sequence[Message], listed: Any, folder: Location) -> list[Message]:
    """`listed` is the row's column of images, or None if it has none: `<image>` is then only text.

    They fill the tags and the empty image parts in order. If there are none, they open the first user message.
    """
    images = listed if isinstance(listed, list) else [listed] if listed else []
    contents = [_parts(message["content"], listed is not None) for message in messages]
    empty = [part for parts in contents for part in parts if "text" not in part and part["image"] is None]
    if images and not empty:
        empty = [{"image": None} for _ in images]
        contents[next((at for at, it in enumerate(messages) if it["role"] == "user"), 0)][:0] = empty
    if len(empty) != len(images):
        raise InputError(f"this row's prompt has places for {len(empty)} images, but the row has {len(images)}.")
    for part, image in zip(empty, images, strict=True):
        part["image"] = image
    return [
        message | {"content": [_normal(part, folder) for part in parts]}
        if any("image" in p for p in parts)
        else message
        for message, parts in zip(messages, contents, strict=True)
    ]


def _parts(content: str | list[Part], has_column: bool) -> list[Part]:
    """Each is {"text": ...} or {"image": ...}."""
    parts: list[Part] = []
    for part in [{"text": content}] if isinstance(content, str) else content:
        for at, piece in enumerate(_TAGS.split(part["text"]) if "text" in part else ()):
            if at % 2 and piece != "<image>":
                parts.append({"image": piece.removeprefix("<img>").removesuffix("</img>")})
            elif at % 2 and has_column:
                parts.append({"image": None})
            elif piece:
                parts.append({"text": piece})
        if "text" not in part:
            parts.append({"image": _held(part)})
    return parts


def _held(value: Any) -> Any:
    while isinstance(value, dict):
        value = next((value[key] for key in _KEYS if value.get(key)), None)
    return value


def _normal(part: Part, folder: Location) -> Part:
    if "text" in part:
        return {"type": "text", "text": part["text"]}
    return {"type": "image_url", "image_url": {"url": _url(_held(part["image"]), folder)}}


def _url(image: Any, folder: Location) -> str:
    if not (isinstance(image, str) and image) or image.startswith(("b'", 'b"')):  # As other bytes are stored.
        raise InputError(f"an image is a path, a data URL or an image file's bytes, but this row has {image!r:.60}.")
    if image.startswith("data:"):
        return image
    if _BARE_BASE64.fullmatch(image):
        return data_url(b"") + image
    if re.match("https?://", image):
        raise InputError(f"the image {image} is on the web, and Treadle fetches nothing. Download it.")
    return data_url(_file(image.removeprefix("file://"), folder))


def _file(name: str, folder: Location) -> bytes:
    """A relative path starts at the data file's folder or, failing that, at the working one."""
    try:
        path = Path(name).expanduser()
        with _beside(folder, path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise InputError(f"there is no image {name:.200}, beside the data file or in the working folder.") from None
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"the image {name:.200} cannot be read: {getattr(error, 'strerror', error)}.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"the image {name} is larger than the limit of {MAX_BYTES >> 20} MiB.")
    return data


def _beside(folder: Location, path: Path) -> Location:
    if isinstance(folder, Path):
        return folder / path if (folder / path).exists() else path
    inside = not path.is_absolute() and ".." not in path.parts
    return folder / str(path) if inside and (folder / str(path)).is_file() else path


def hashed(value: Any) -> Any:
    """Any JSON, with a hash in the place of each data URL."""
    if isinstance(value, dict):
        return {key: hashed(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(hashed, value))
    is_image = isinstance(value, str) and (value.startswith("data:") or _BARE_BASE64.fullmatch(value))
    return hashlib.sha256(value.encode()).hexdigest() if is_image else value
