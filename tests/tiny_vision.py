"""Tiny vision-language models from the hub's own classes, and their oracle: the stock forward pass on pixel values."""

import io
import random

import numpy as np
import PIL.Image
import torch
import transformers
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageTextToText

from tests import tiny
from treadle.chat.tokenizer import ChatTokenizer
from treadle.config.data import DataConfig
from treadle.images import data_url, images_in, with_placeholders
from treadle.model.loading import find_model

_TEXT = {"vocab_size": tiny.VOCABULARY, "bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS, "pad_token_id": tiny.EOS}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "initializer_range": 0.2}
_SIGLIP = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 2}
_QWEN = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "patch_size": 2}
_QWEN3 = _QWEN | {"num_position_embeddings": 4}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def _rope(**more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], **more}}


_HYBRID = tiny.HYBRID["qwen3_5_text"] | _rope(partial_rotary_factor=0.25)
SHAPES = {
    "idefics3": (tiny.FAST["llama"] | {"model_type": "llama", "tie_word_embeddings": False}, _SIGLIP),
    "gemma3": (tiny.FAST["gemma3_text"] | {"sliding_window": 3}, _SIGLIP | {"vision_use_head": False}),
    "qwen2_5_vl": (tiny.FAST["qwen3"] | _rope(), _QWEN | {"window_size": 8, "fullatt_block_indexes": [1]}),
    "qwen3_vl": (tiny.FAST["qwen3"] | _rope(), _QWEN3 | {"deepstack_visual_indexes": [0]}),
    "qwen3_5": (_HYBRID, _QWEN3),
}
FAMILIES = list(SHAPES)
SHAPES["qwen3_5_moe"] = (_HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 16}, _QWEN3)
SHAPES["qwen3_vl_moe"] = (SHAPES["qwen3_vl"][0] | _EXPERTS, SHAPES["qwen3_vl"][1])
SHAPES["smolvlm"] = SHAPES["idefics3"]
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
# What the template writes for an image, and the special tokens. The first of those is the placeholder.
_WRITING = {
    "idefics3": ("<image>", ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILES]),
    "gemma3": ("<start_of_image>", ["<image_soft_token>", "<start_of_image>", "<end_of_image>"]),
    "qwen": (
        "<|vision_start|><|image_pad|><|vision_end|>",
        ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
    ),
}
_WRITING["smolvlm"] = _WRITING["idefics3"]
PLACEHOLDER = 261
_CONTENT = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
)


def save_model(folder, family, seed=0):
    written, special = _WRITING.get(family, _WRITING["qwen"])
    tokenizer = tiny.make_tokenizer(tiny.TEMPLATE.replace("{{ m.content }}", _CONTENT.replace("IMAGE", written)))
    tokenizer.add_tokens(special, special_tokens=True)
    if family in ("idefics3", "smolvlm"):
        own = {"image_token_id": PLACEHOLDER, "scale_factor": 2, "pad_token_id": tiny.EOS}
        kind = transformers.SmolVLMImageProcessorPil if family == "smolvlm" else transformers.Idefics3ImageProcessorPil
        images = kind(size={"longest_edge": 16}, max_image_size={"longest_edge": 8})
    elif family == "gemma3":
        own = {"image_token_index": PLACEHOLDER, "mm_tokens_per_image": 4}
        own |= {"boi_token_index": PLACEHOLDER + 1, "eoi_token_index": PLACEHOLDER + 2}
        images = transformers.Gemma3ImageProcessorPil(size={"height": 8, "width": 8})
    else:
        names = ("image_token_id", "vision_start_token_id", "vision_end_token_id", "video_token_id")
        own = {name: PLACEHOLDER + at for at, name in enumerate(names)}
        images = transformers.Qwen2VLImageProcessorPil(patch_size=2, min_pixels=16, max_pixels=256)
    text, vision = SHAPES[family]
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, text_config=_TEXT | text, vision_config=dict(vision), **own)
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "projection" in name or name.endswith("bias"):  # Gemma's projector starts at 0.
                parameter.normal_(0, 0.2)
    for part in (model, tokenizer, images):
        part.save_pretrained(folder)
    return str(folder)


def picture(seed, width=12, height=8):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(image, kind="png", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def parts(*pieces):
    """Text, and pictures, as OpenAI's API has them."""
    return [
        {"type": "text", "text": it}
        if isinstance(it, str)
        else {"type": "image_url", "image_url": {"url": data_url(saved(it))}}
        for it in pieces
    ]


def codec(folder, **data):
    source, config = find_model(folder), DataConfig(**data)
    return ChatTokenizer(source.tokenizer, config, images=source.image_reader(config.image))


def contexts(folder):
    """The first two have the same ids but for their images. One has two images, one has one twice, and one none."""
    prompts = [
        ("Look ", picture(0), "and say."),
        ("Look ", picture(1), "and say."),
        ("Look ", picture(0), "and ", picture(2, 8, 16), "too."),
        (picture(3, 20, 5), picture(3, 20, 5)),
        ("Look and say.",),
    ]
    writer = codec(folder)
    return [writer.encode([{"role": "user", "content": parts(*pieces)}]) for pieces in prompts]


def turns(folder):
    rng = random.Random(0)
    return [tiny.turn(context, tiny.tokens(rng, size)) for context in contexts(folder) for size in (2, 5)]


def stock(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def stock_logprobs(model, context, ids, temperature=1.0):
    """A placeholder among `ids` would be taken for an image, so its embedding is moved to a spare id."""
    spare, inputs = tiny.VOCABULARY - 1, {}
    tokens = torch.tensor([[*with_placeholders(context), *(spare if it == PLACEHOLDER else it for it in ids)]])
    if pictures := [PIL.Image.open(io.BytesIO(image.data)) for _, image in images_in(context)]:
        pixels = AutoImageProcessor.from_pretrained(model.name_or_path)([pictures], return_tensors="pt")
        inputs = {name: values for name, values in pixels.items() if name != "num_crops"}
        kind = {"gemma3": "token_type_ids", "idefics3": None, "smolvlm": None}.get(
            model.config.model_type, "mm_token_type_ids"
        )
        inputs |= {kind: (tokens == PLACEHOLDER).int()} if kind else {}
    model.base_model.rope_deltas = None
    sampled = (tokens == spare) & torch.tensor([[False] * len(context) + [it == PLACEHOLDER for it in ids]])
    embeddings = model.get_input_embeddings()

    def restore(_, __, output):
        return torch.where(sampled[..., None], embeddings.forward(torch.tensor(PLACEHOLDER)), output)

    with embeddings.register_forward_hook(restore):
        logits = model(input_ids=tokens, use_cache=False, **inputs).logits[0, len(context) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(ids)), list(ids)]
