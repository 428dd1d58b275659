"""What differs between one kind of server and another: how it is launched, and its HTTP routes."""

import json
import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import aiohttp
import torch
from torch import Tensor

from treadle.engines.replica import EngineSpec
from treadle.engines.servers.installed import check_images
from treadle.engines.servers.pixels import PixelCache, Pixels, PlacedImage
from treadle.errors import InputError, RunError, summary
from treadle.images import has_images
from treadle.model.loading import ModelSource
from treadle.records import Ids, Request, TopLogprobs, Turn

Post = tuple[str, dict[str, Any]]
CHUNK_BYTES = 1 << 20


class Unreachable(RunError):
    """The server is gone, or gives no answer."""


@dataclass(frozen=True)
class HttpClient:
    url: str
    key: str = field(repr=False)
    timeout: float

    async def get(self, route: str, timeout: float | None = None) -> Any:
        return await self._call("GET", route, None, timeout)

    async def post(self, route: str, body: Any = None) -> Any:
        return await self._call("POST", route, body or {}, None)

    async def _call(self, method: str, route: str, body: Any, timeout: float | None) -> Any:
        """On a connection of its own, so that none is reused just as the server closes it. No proxy is used."""
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        limit = aiohttp.ClientTimeout(total=timeout or self.timeout)
        data = None
        if body is not None:
            pieces = _as_json(body)
            headers |= {"Content-Type": "application/json", "Content-Length": str(sum(map(len, pieces)))}
            data = _in_chunks(pieces)
        try:
            async with aiohttp.request(
                method, self.url + route, data=data, headers=headers, timeout=limit, allow_redirects=False
            ) as response:
                text = await response.text(errors="replace")
        except TimeoutError:
            raise Unreachable(f"{self.url} did not answer {route} within {limit.total:g} seconds.") from None
        except aiohttp.ClientError as error:
            raise Unreachable(f"{self.url} did not answer {route}: {summary(error)}") from None
        reply = json.loads(text) if response.content_type == "application/json" and text else text
        if response.status != 200 or (isinstance(reply, dict) and reply.get("success") is False):
            kind = Unreachable if response.status >= 500 else RunError
            raise kind(f"{self.url} answered {route} with {response.status}: {text[:1000]}")
        return reply


def _as_json(body: Any) -> list[bytes]:
    """In pieces, so that the megabytes of an image are not scanned or copied for each request."""
    mark, images = secrets.token_hex(16), []

    def stand_in(pixels: Pixels) -> str:
        images.append(pixels.base64.result())
        return mark

    first, *rest = json.dumps(body, default=stand_in).encode().split(mark.encode())
    return [first, *(piece for pair in zip(images, rest, strict=True) for piece in pair)]


async def _in_chunks(pieces: Iterable[bytes]) -> AsyncIterator[bytes]:
    for piece in pieces:
        for start in range(0, len(piece), CHUNK_BYTES):
            yield piece[start : start + CHUNK_BYTES]


@dataclass(frozen=True)
class Nodes:
    """Of a server that spans several. Each runs a part of it, and only the first takes requests."""

    count: int
    rank: int
    host: str  # Of the first, where the parts meet.
    ports: tuple[int, int]


@dataclass(frozen=True)
class Launch:
    """What a server is to be."""

    spec: EngineSpec
    source: ModelSource
    dtype: str  # As torch names it.
    cuda: bool
    nodes: Nodes | None = None

    @property
    def follows(self) -> bool:
        return bool(self.nodes and self.nodes.rank)

    @property
    def host(self) -> str:
        """The address on which this node's ranks reach the others."""
        return os.environ["TREADLE_HOST"] if self.nodes else "127.0.0.1"

    @property
    def cache_tokens(self) -> int | None:
        """On a CPU, a share of all the memory would be far more than a run can use."""
        role, longest = self.spec.section, self.spec.longest
        enough = max(min(role.max_running * longest, 1 << 15), 2 * longest, 1024)
        return role.cache_tokens or (None if self.cuda or role.memory != "auto" else enough)


class Control(NamedTuple):
    """A server's routes that change its state, each with the body to post."""

    flush: Post
    pause: Post
    unpause: Post
    sleep: dict[int, Post]  # By level.
    wake_weights: Post
    wake_cache: Post
    begin_update: Post
    end_update: Post


def ranked(logprobs: Iterable[tuple[int, float]], count: int) -> TopLogprobs:
    return tuple(sorted(dict(logprobs).items(), key=lambda pair: -pair[1])[:count])


class ServerApi(ABC):
    module: ClassVar[tuple[str, ...]]  # What `python -m` runs.
    owned: ClassVar[frozenset[str]]  # The flags that `args` may not set.

    def __init__(self, http: HttpClient, launch: Launch) -> None:
        self.http = http
        self.launch = launch
        self._pixels = PixelCache(getattr(torch, launch.dtype), self.encode)

    async def images(self, ids: Ids) -> list[PlacedImage]:
        if not has_images(ids):
            return []
        spec, source = self.launch.spec, self.launch.source
        if not source.whole:
            raise InputError(f"{spec.key}: a prompt has an image, but {source.name} reads none.")
        check_images(spec.key, spec.section, source.whole.model_type, self.launch.cuda)
        return await self._pixels.placed(ids)

    def check_count(self, counted: int, ids: Ids) -> None:
        """`counted` is the server's own count of the tokens in a prompt."""
        if counted != len(ids):
            raise RunError(
                f"{self.http.url} read a prompt of {len(ids)} tokens as {counted}, so its log-probabilities are not of "
                "these tokens. It must neither truncate a prompt nor expand its images: check the server's flags."
            )

    @staticmethod
    @abstractmethod
    def encode(inputs: dict[str, Tensor]) -> bytes:
        """The base64 of an image's inputs to the tower."""

    @abstractmethod
    def control(self) -> Control: ...

    @abstractmethod
    def flags(self, private: Path) -> dict[str, Any]:
        """Without the address. `private` is a folder for the key, which a command line would show to every user."""

    @abstractmethod
    def environment(self) -> dict[str, str]: ...

    @abstractmethod
    async def load(self, timeout: float) -> int:
        """How many requests it holds. It raises unless the server is ready, and takes our key."""

    @abstractmethod
    async def generate(self, name: str, request: Request) -> Turn:
        """It has no versions."""

    @abstractmethod
    async def abort(self, name: str) -> None: ...

    @abstractmethod
    async def score(self, context: Ids, ids: Ids, top_k: int) -> list[tuple[float, TopLogprobs]]:
        """For each id, at a temperature of 1."""

    @abstractmethod
    async def update(self, bucket: dict[str, Any]) -> None:
        """Load what `guest.treadle_bucket` makes of this."""

    @abstractmethod
    async def reload(self, folder: Path) -> None:
        """Load a Hugging Face folder."""
