"""Each kernel against its definition, over awkward shapes. The interpreter has no bf16, so it takes fp16 instead."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from treadle import RunError
from treadle.accelerator.kernels import layers, paged_attention, sampling
from treadle.engines.builtin import paged, sampler
from treadle.engines.builtin.paged_plan import decode_ranges
from treadle.model import head
from treadle.records import Request


@pytest.fixture(params=["fp32", "half"])
def randn(request, kernel_device):
    torch.manual_seed(0)
    half = torch.bfloat16 if kernel_device.type == "cuda" else torch.float16
    return lambda *shape: torch.randn(shape).to(kernel_device, half if request.param == "half" else torch.float32)


def assert_close(ours, expected):
    limit = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[ours.dtype]
    torch.testing.assert_close(ours.double().cpu(), expected.double().cpu(), atol=limit, rtol=limit)


def attention_of_one(query, keys, values, scale, window=None, softcap=None, sinks=None):
    """[H, D] over all the [K, G, D] keys up to its own."""
    repeats = len(query) // keys.shape[1]
    keys, values = (it[-(window or 0) :].double().repeat_interleave(repeats, 1) for it in (keys, values))
    logits = torch.einsum("hd,khd->hk", query.double(), keys) * scale
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    logits = logits if sinks is None else torch.cat([logits, sinks[:, None]], dim=1)
    return torch.einsum("hk,khd->hd", logits.softmax(1)[:, : len(keys)], values)


def scattered_cache(randn, slots, kv_heads, widths):
    """Written by the kernel. A slot that is not in use holds NaN."""
    rows = [randn(len(slots), kv_heads, width) for width in widths]
    cache = [it.new_full((2 * len(slots), *it.shape[1:]), torch.nan) for it in rows]
    addresses = torch.tensor([it.data_ptr() for it in cache], device=rows[0].device)
    paged_attention.write_cache(*rows, addresses, torch.tensor(slots, device=addresses.device))
    assert all(torch.equal(it[slots], written) for it, written in zip(cache, rows, strict=True))
    assert cache[0].isnan().sum() == rows[0].numel()
    return cache, addresses


SHAPES = [
    pytest.param(4, 2, (16, 16), {}, id="plain"),
    pytest.param(7, 1, (24, 24), {"window": 70}, id="odd heads, window"),
    pytest.param(2, 2, (40, 8), {"softcap": 1.5, "sinks": True}, id="narrow values, soft cap, sinks"),
    pytest.param(20, 1, (128, 128), {"window": 1, "sinks": True}, id="more heads than a tile has rows"),
]


@pytest.mark.parametrize(("heads", "kv_heads", "widths", "options"), SHAPES)
def test_decoding_groups_that_share_their_prompts(randn, heads, kv_heads, widths, options):
    # Each is a prompt's length, and how many tokens of its own each sample has. A tile takes three samples.
    groups = [(0, [1]), (257, [1, 64, 130, 2]), (1, [65, 1])]
    free = random.Random(0).sample(range(1040), 520 + 2)
    paths, keys, prefixes = [], [], []
    (key_cache, value_cache), addresses = scattered_cache(randn, [*free], kv_heads, widths)
    for group, (prompt, lengths) in enumerate(groups):
        shared = [free.pop() for _ in range(prompt)]
        paths += [shared + [free.pop() for _ in range(length)] for length in lengths]
        keys, prefixes = keys + [group] * len(lengths), prefixes + [prompt] * len(lengths)
    device, rows, positions = addresses.device, np.arange(len(paths))[::-1], np.array([len(it) - 1 for it in paths])
    table = torch.full((len(paths), 400), 1 << 30, dtype=torch.int32)
    for row, path in zip(rows, paths, strict=True):
        table[row, : len(path)] = torch.tensor(path)
    own, shared = decode_ranges(rows, positions, np.array(keys), np.array(prefixes), 3)
    work = [
        paged_attention.Tiles(F.pad(torch.tensor(ranges.copy()), (0, 1)).contiguous().to(device), width, splits)
        for ranges, width, splits in [(own, 1, 2), (shared, 3, 3)]
    ]
    query, options = randn(len(paths) + 1, heads, widths[0]), options | {"sinks": options.get("sinks") and randn(heads)}
    given = table.to(device), torch.tensor([*positions, 0], device=device), work

    output = paged_attention.attend(query, (kv_heads, widths[1]), addresses, *given, 0.2, **options)

    for at, path in enumerate(paths):
        assert_close(output[at], attention_of_one(query[at], key_cache[path], value_cache[path], 0.2, **options))
    assert not output[-1].any()  # Padding.
    assert shared[2].tolist() == [3, 2] and (own[4] - own[3]).tolist() == [1, 1, 64, 130, 259, 65, 1]


@pytest.mark.parametrize(("heads", "kv_heads", "widths", "options"), SHAPES[:3])
def test_several_queries_of_one_sequence(randn, heads, kv_heads, widths, options):
    path = random.Random(0).sample(range(280), 140)
    (key_cache, value_cache), addresses = scattered_cache(randn, path, kv_heads, widths)
    device, options = addresses.device, options | {"sinks": options.get("sinks") and randn(heads)}
    # The last 17 tokens. Some of them see nothing of the second split.
    tiles = paged_attention.Tiles(torch.tensor([[0, 0], [0, 9], [9, 8], [0, 0], [132, 140]], device=device), 9, 2)
    given = torch.tensor([path], dtype=torch.int32, device=device), torch.arange(123, 140, device=device), [tiles]
    query = randn(17, heads, widths[0])

    output = paged_attention.attend(query, (kv_heads, widths[1]), addresses, *given, 0.2, **options)

    for at in range(17):
        seen = path[: 124 + at]
        assert_close(output[at], attention_of_one(query[at], key_cache[seen], value_cache[seen], 0.2, **options))


@pytest.mark.parametrize(("shape", "offset"), [((1, 1, 6), 0.0), ((67, 3, 24), 1.0), ((2, 1, 2560), 0.0)])
def test_norm_and_rotary(randn, shape, offset):
    x, cos, sin = randn(*shape), randn(shape[0], shape[2]).cos(), randn(shape[0], shape[2]).sin()
    norm = layers.Norm(randn(shape[2]), 0.1, offset)
    normed = F.rms_norm(x.double(), shape[2:], offset + norm.weight.double(), 0.1)
    assert_close(layers.rms_norm(x, norm), normed)
    for given, plain in [(None, x.double()), (norm, normed)]:
        first, second = plain.chunk(2, dim=-1)
        expected = plain * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]
        assert_close(layers.rotary(x, cos, sin, given), expected)


@pytest.mark.parametrize("gelu", [False, True])
def test_gated_activations(randn, gelu):
    gate, up = 8 * randn(41, 3, 34)[..., ::2], randn(41, 3, 17)
    opened = F.gelu(gate.double(), approximate="tanh") if gelu else F.silu(gate.double())
    assert_close(layers.gated(gate, up, gelu), opened * up)


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "inputs", "outputs"), [(1, 2, 9, 8, 8), (21, 2, 5, 70, 65), (70, 1, 3, 33, 7)]
)
def test_the_grouped_matmul(randn, tokens, top_k, experts, inputs, outputs):
    weight, bias = randn(experts, outputs, inputs).mT / 8, randn(experts, outputs)
    # The first expert is everyone's choice, and the second nobody's.
    scores = randn(tokens, experts) + torch.tensor([99, -99, *[0] * (experts - 2)], device=bias.device)
    chosen = scores.topk(top_k).indices.flatten()
    routes = layers.ExpertRoutes.of(chosen, experts)
    for x, matrices, added in [
        (randn(tokens, inputs), weight, bias),
        (randn(len(chosen), inputs), weight.contiguous(), None),
    ]:
        by_pair = x.repeat_interleave(len(chosen) // len(x), 0).double()
        expected = torch.einsum("sk,skn->sn", by_pair, weight[chosen].double()) + (0 if added is None else bias[chosen])
        assert_close(layers.grouped_matmul(x, matrices, added, routes), expected)


@pytest.mark.parametrize(("biased", "scale", "softcap"), [(False, 1, None), (True, 0.5, 2)])
def test_the_fused_head(randn, biased, scale, softcap, monkeypatch, caplog):
    monkeypatch.setattr(head, "tile_elements", lambda _: 7 * 1280 // 4)
    monkeypatch.setattr(head, "_kernels_work", lambda *_: True)
    monkeypatch.setattr(head, "_for_logits", None)
    inputs = [it.requires_grad_() for it in [randn(7, 8), randn(2601, 8) / 2, *[randn(2601)] * biased]]
    targets = torch.tensor([0, 1023, 1024, 1279, 1280, 2560, 2600], device=inputs[0].device)
    logits = scale * F.linear(*(it.double() for it in inputs))
    whole = torch.distributions.Categorical(logits=(softcap * (logits / softcap).tanh() if softcap else logits) / 0.7)

    scores = head.Head(inputs[1], inputs[2] if biased else None, scale, softcap, 0.7).score(inputs[0], targets)

    for ours, expected in [(scores.logprob, whole.log_prob(targets)), (scores.entropy, whole.entropy())]:
        assert_close(ours.to(inputs[0].dtype), expected)
        upstream = randn(7) / 4
        both = (torch.autograd.grad((it * upstream).sum(), inputs, retain_graph=True) for it in (ours, expected))
        for pair in zip(*both, strict=True):
            assert_close(*pair)


@pytest.mark.parametrize("vocabulary", [5, 256, 1301])
def test_a_seed_draws_the_tokens_that_the_plain_sampler_does(kernel_device, vocabulary, monkeypatch):
    monkeypatch.setattr(sampling, "CHUNK", 512)
    rng = random.Random(vocabulary)
    ways = [(1, 1, None), (0, 1, None), (0.6, 1, None), (1, 0.6, None), (2, 1, 3), (0.8, 0.7, 40), (1, 1e-6, 10**12)]
    seeds = [0, -5, 2**63, 2**64 + 3, 2**130 + 1, rng.getrandbits(63), rng.getrandbits(63)]
    requests = [Request("", (), seed, 1, *way) for seed, way in zip(rng.sample(seeds, 7), ways, strict=True)]
    positions = [rng.choice([0, 1, 77, 2**31]) for _ in ways]
    # Logits that come from bf16 are often equal. A mask may make some minus infinity.
    logits = (4 * torch.randn(len(ways), vocabulary, generator=torch.Generator().manual_seed(0))).round() / 2
    logits[:, 1::4] = -torch.inf
    tokens, logprobs = sampler.draw(logits.clone(), requests, positions)
    ours = sampler.checked(paged.draw_on_device(logits.to(kernel_device), requests, positions).numpy(force=True))
    assert ours == (tokens, pytest.approx(logprobs, abs=1e-5))


@pytest.mark.gpu
def test_many_draws_from_a_whole_vocabulary():
    logits = 3 * torch.randn(256, 151936, generator=torch.Generator().manual_seed(0))
    requests = [Request("", (), n, 1, 0.9, [1, 0.9][n % 2], [None, 50, None][n % 3]) for n in range(256)]
    expected, _ = sampler.draw(logits.clone(), requests, range(256))
    assert paged.draw_on_device(logits.cuda(), requests, range(256))[0].tolist() == expected


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("broken", [[0.0, torch.nan, 1.0], [torch.nan] * 3, [0.0, torch.inf, 1.0]])
def test_broken_logits_give_a_real_id_and_then_an_error(kernel_device, broken):
    requests = [Request("", (), 0, 1, temperature) for temperature in (0, 1)]
    drawn = paged.draw_on_device(torch.tensor([broken] * 2, device=kernel_device), requests, [0, 0]).numpy(force=True)
    assert set(drawn[0]) <= {0, 1, 2} and not np.isfinite(drawn[1]).any()
    with pytest.raises(RunError, match="not finite"):
        sampler.checked(drawn)
