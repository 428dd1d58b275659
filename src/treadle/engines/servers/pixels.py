"""Images as servers get them: our own processor's pixel values, and the places of their tokens among our own ids.

Given a file, a server would look for its placeholder in the prompt, where a policy can also have sampled one.
"""

import asyncio
import collections
import hashlib
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.images import Image, images_in, open_image
from treadle.records import Ids

KEPT = 32  # Images that stay encoded after their last request, for a later turn.
THREADS = 4

Encode = Callable[[dict[str, Tensor]], bytes]  # To base64.


class Pixels:
    """One image's, which are encoded on another thread. In a request's body it stands for their base64."""

    def __init__(self, image: Image, dtype: torch.dtype, encode: Encode, threads: ThreadPoolExecutor) -> None:
        # A server caches by this, and one that we attach to may have seen the file under other settings.
        self.key = hashlib.sha256(f"{image.name} {image.processor.to_json_string()}".encode()).hexdigest()
        self.base64 = threads.submit(lambda: encode(_tower_inputs(image, dtype)))


def _tower_inputs(image: Image, dtype: torch.dtype) -> dict[str, Tensor]:
    """`pixel_values` has a row for each of Qwen's patches, or for each tile."""
    found = image.processor(open_image(image.data), return_tensors="pt")
    pixels = found["pixel_values"].to(dtype).contiguous()
    if "image_grid_thw" in found:
        return {"pixel_values": pixels, "image_grid_thw": found["image_grid_thw"]}
    if pixels.ndim == 4:
        return {"pixel_values": pixels, "num_patches": torch.tensor([len(pixels)])}
    (tiles,) = pixels
    (mask,) = found.get("pixel_attention_mask", torch.ones_like(pixels[:, :, 0]))
    return {"pixel_values": tiles, "pixel_attention_mask": mask.bool(), "num_patches": torch.tensor([len(tiles)])}


@dataclass(frozen=True)
class PlacedImage:
    pixels: Pixels
    start: int
    own: list[bool]  # For each token from its first to its last: False for the text between two tiles.


class PixelCache:
    """An image is encoded once for all the requests that are open with it."""

    def __init__(self, dtype: torch.dtype, encode: Encode) -> None:
        self._dtype = dtype
        self._encode = encode
        self._threads = ThreadPoolExecutor(THREADS, "pixels")
        self._open: weakref.WeakValueDictionary[str, Pixels] = weakref.WeakValueDictionary()
        self._latest: collections.deque[Pixels] = collections.deque(maxlen=KEPT)

    async def placed(self, ids: Ids) -> list[PlacedImage]:
        """Returns once all are encoded."""
        placed = []
        for start, image in images_in(ids):
            own = [at for at in range(start, len(ids)) if ids[at] == ids[start]][: image.tokens]
            placed.append(
                PlacedImage(self._pixels(image), start, [it == ids[start] for it in ids[start : own[-1] + 1]])
            )
        for it in placed:
            await asyncio.shield(asyncio.wrap_future(it.pixels.base64))  # Other requests wait for it too.
        return placed

    def _pixels(self, image: Image) -> Pixels:
        pixels = self._open.get(image.name)
        if pixels is None:
            pixels = self._open[image.name] = Pixels(image, self._dtype, self._encode, self._threads)
            self._latest.append(pixels)
        return pixels
