"""Images as data. An image travels inside a sequence of ids, as tokens whose id is a hash of its file.

So whatever compares ids, in a packed batch or in a cache, tells two images apart without knowing of them.
Shapes: T tokens.
"""

from __future__ import annotations

import base64
import functools
import hashlib
import io
import itertools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageOps
from numpy.typing import NDArray

from treadle.errors import InputError, summary

FIRST_ID = 1 << 62  # No vocabulary reaches it.
MAX_PIXELS = 50_000_000
MAX_BYTES = 32 << 20
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"RIFF", b"GIF8", b"BM", b"II*\0", b"MM\0*")


def decode(data: bytes) -> PIL.Image.Image:
    """A file's picture, upright."""
    if len(data) > MAX_BYTES:
        raise InputError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB.")
    try:
        with warnings.catch_warnings(action="ignore"):
            picture = PIL.Image.open(io.BytesIO(data), formats=FORMATS)
            if picture.width * picture.height > MAX_PIXELS:
                raise PIL.Image.DecompressionBombError
            picture.load()
            PIL.ImageOps.exif_transpose(picture, in_place=True)
    except PIL.Image.DecompressionBombError:
        raise InputError(f"it has more than the limit of {MAX_PIXELS:,} pixels.") from None
    except PIL.UnidentifiedImageError:
        raise InputError(f"it is not a file of one of these kinds: {', '.join(FORMATS)}.") from None
    except Exception as error:  # Each decoder raises its own kinds.
        raise InputError(f"it is damaged or cut short. {summary(error)}") from None
    return picture


def open_image(data: bytes) -> PIL.Image.Image:
    """A file's picture as a viewer shows it: in RGB, and on white where it is transparent."""
    picture = decode(data)
    if picture.mode.startswith("I;16"):
        picture = picture.convert("I").point(lambda value: value / 257)
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    picture = picture.convert("RGBA")
    page = PIL.Image.new("RGB", picture.size, "white")
    page.paste(picture, mask=picture)
    return page


def data_url(data: bytes, kind: str = "png") -> str:
    """A reader goes by the bytes, whatever `kind` says."""
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def as_data_url(value: object) -> str | None:
    """Of a Pillow image, or of the bytes of an image's file. None for anything else."""
    if isinstance(value, PIL.Image.Image):
        file = io.BytesIO()
        upright = PIL.ImageOps.exif_transpose(value)
        upright.convert("RGBA" if upright.has_transparency_data else "RGB").save(file, "png")
        return data_url(file.getvalue())
    return data_url(value) if isinstance(value, bytes) and value.startswith(_SIGNATURES) else None


def from_data_url(url: str) -> bytes:
    start, _, content = url.partition(",")
    if not (start.startswith("data:") and start.endswith(";base64")):
        raise InputError("it is not a data URL in base64, and Treadle fetches nothing.")
    try:
        return base64.b64decode(content)
    except ValueError as error:
        raise InputError(f"its base64 cannot be read: {error}.") from None


@dataclass(frozen=True)
class Image:
    """A picture, and how the policy reads it."""

    data: bytes = field(repr=False)  # Its file.
    processor: Any = field(repr=False, compare=False)  # transformers', which makes its pixel values.
    placeholder: int  # The id that stands for each of its tokens in the vocabulary.
    tokens: int
    columns: int = 0  # Under M-RoPE: the width of its grid of tokens.
    bidirectional: bool = False  # Whether its tokens all attend to each other.

    @functools.cached_property
    def name(self) -> str:
        return hashlib.sha256(self.data).hexdigest()[:16]

    def saved(self, kind: str = "png", longest_side: int | None = None) -> bytes:
        """What `open_image` sees, as a file that any other program reads the same."""
        picture, file = open_image(self.data), io.BytesIO()
        if longest_side:
            picture.thumbnail((longest_side, longest_side))
        picture.save(file, kind)
        return file.getvalue()


class ImageToken(int):
    """The id of each of an image's tokens."""

    image: Image

    def __new__(cls, image: Image) -> ImageToken:
        token = super().__new__(cls, FIRST_ID | int(image.name, 16) >> 2)
        token.image = image
        return token

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageToken, (self.image,)


def has_images(ids: Sequence[int]) -> bool:
    return max(ids, default=0) >= FIRST_ID


def images_in(ids: Sequence[int]) -> list[tuple[int, Image]]:
    """Each with the position of its first token."""
    found, left = [], 0
    for position, token in enumerate(ids if has_images(ids) else ()):
        if isinstance(token, ImageToken):
            if not left:
                found.append((position, token.image))
            left = (left or token.image.tokens) - 1
    return found


def with_placeholders(ids: Sequence[int], collapsed: bool = False) -> Sequence[int]:
    """The ids as the model's own processor has them. If `collapsed`, one stands for each run of an image's tokens."""
    if not has_images(ids):
        return ids
    plain: list[int] = []
    for token, run in itertools.groupby(ids):
        if isinstance(token, ImageToken):
            plain += [token.image.placeholder] * (1 if collapsed else len(list(run)))
        else:
            plain += run
    return plain


@dataclass(frozen=True)
class ImageLayout:
    """What a forward pass must know of some tokens, when they or their prefixes have images."""

    images: Mapping[int, Image]  # By id.
    ids: NDArray[np.int64]  # [T] That of each token's image, or 0 for text.
    rows: NDArray[np.int64]  # [T] Which of the image's features the token is.
    rope: NDArray[np.int64]  # [3, T] Positions in time, height and width. Without M-RoPE, the three are equal.

    @classmethod
    def of(cls, sequence: Sequence[int]) -> ImageLayout:
        """A whole sequence's. Under M-RoPE an image takes as many positions as the longer side of its grid."""
        ids = np.array(sequence, np.int64)
        ids[ids < FIRST_ID] = 0
        images, rows, rope = {}, np.zeros_like(ids), np.tile(np.arange(len(ids)), (3, 1))
        for start, image in images_in(sequence):
            images[int(ids[start])] = image
            own = start + np.flatnonzero(ids[start:] == ids[start])[: image.tokens]
            rows[own] = np.arange(len(own))
            if image.columns:
                rope[:, own] = rope[0, start] + np.stack([0 * own, *np.divmod(rows[own], image.columns)])
                rope[:, own[-1] + 1 :] -= image.tokens - max(image.columns, image.tokens // image.columns)
        return cls(images, ids, rows, rope)

    @classmethod
    def text(cls, positions: NDArray[np.int64]) -> ImageLayout:
        return cls({}, np.zeros_like(positions), np.zeros_like(positions), np.tile(positions, (3, 1)))

    @classmethod
    def joined(cls, parts: Iterable[ImageLayout]) -> ImageLayout:
        images, *arrays = zip(*((it.images, it.ids, it.rows, it.rope) for it in parts), strict=True)
        everyone = {key: image for some in images for key, image in some.items()}
        return cls(everyone, *(np.concatenate(pieces, axis=-1) for pieces in arrays))

    def __getitem__(self, part: slice) -> ImageLayout:
        ids = self.ids[part]
        images = {key: image for key, image in self.images.items() if key in ids}
        return ImageLayout(images, ids, self.rows[part], self.rope[:, part])

    def blocks(self) -> list[range]:
        """The runs of tokens that all attend to each other."""
        starts = np.flatnonzero((self.ids != 0) & (self.rows == 0)).tolist()
        images = [self.images[self.ids[start]] for start in starts]
        return [range(at, at + it.tokens) for at, it in zip(starts, images, strict=True) if it.bidirectional]
