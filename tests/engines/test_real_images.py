"""Images on the real SGLang and vLLM, against stock transformers."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from safetensors.torch import load, save_file
from transformers import AutoTokenizer

from tests import tiny, tiny_vision
from tests.engines import real
from tests.engines.test_contract import SHORT, TEMPERATURE, Rig
from tests.engines.test_real_runs import assert_in_step
from tests.launch.test_train import again
from tests.tiny_vision import PLACEHOLDER, picture
from treadle.engines.servers import api
from treadle.images import ImageToken
from treadle.records import Turn

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]
SERVED = [(engine, family) for engine in ("sglang", "vllm") for family in tiny_vision.FAMILIES]
SERVED.remove(("sglang", "qwen2_5_vl"))  # It takes patches of any size but 14 for finished features.
TEXT_ONLY = [("sglang", "idefics3"), ("sglang", "gemma3")]  # Their towers are synced all the same.
CAUSAL = ("vllm", "gemma3")  # Refused on a CPU. All but the mask can still be compared, under a causal one.


def save_model(folder, family, seed=0):
    """With heads as wide as the servers need."""
    text, vision = tiny_vision.SHAPES[family]
    text = text | real.WIDE_HEADS | {"hidden_size": 128}
    vision = vision | {"hidden_size": 64} | ({"out_hidden_size": 128} if "qwen" in family else {})
    if family in ("qwen2_5_vl", "qwen3_vl"):
        text["rope_parameters"] = text["rope_parameters"] | {"mrope_section": [6, 5, 5]}
    if family in ("qwen3_vl", "qwen3_5"):  # As on the hub. transformers needs no telling.
        text["rope_parameters"] = text["rope_parameters"] | {"mrope_interleaved": True}
    if family == "qwen3_5":
        text["full_attention_interval"] = 2  # SGLang goes by this, which the hub has beside `layer_types`.
        vision["deepstack_visual_indexes"] = []  # As on the hub too. SGLang's default has three.
    with mock.patch.dict(tiny_vision.SHAPES, {family: (text | {"initializer_range": 0.1}, vision)}):
        model = tiny_vision.save_model(folder, family, seed)
    if family == "gemma3":
        as_the_hubs_gemma(folder)
    return model


def as_the_hubs_gemma(folder):
    """The servers need its tower's names and its processor's tokens."""
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = AutoTokenizer.from_pretrained(folder, extra_special_tokens=names)
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])
    tokenizer.save_pretrained(folder)
    (folder / "processor_config.json").write_text('{"image_seq_length": 4, "processor_class": "Gemma3Processor"}')
    tensors = load((folder / "model.safetensors").read_bytes())
    renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): it for name, it in tensors.items()}
    save_file(renamed, folder / "model.safetensors", {"format": "pt"})


def causal(token):
    return ImageToken(replace(token.image, bidirectional=False)) if isinstance(token, ImageToken) else token


class VisionRig(Rig):
    def __init__(self, folder, engine, family):
        self.served = (engine, family)
        super().__init__(folder, *real.launching(engine), "train.vision=train")

    def make_model(self, folder):
        model = save_model(folder, self.served[1])
        self.contexts, stock = tiny_vision.contexts(model), tiny_vision.stock(model)
        if self.served in TEXT_ONLY:
            self.contexts = self.contexts[-1:]
        if self.served == CAUSAL:
            self.contexts = [tuple(map(causal, context)) for context in self.contexts]
            stock.register_forward_pre_hook(lambda _, args, it: (args, it | {"token_type_ids": None}), with_kwargs=True)
        self.probed = self.contexts[0]
        return model, stock

    def expected(self, turn, temperature=TEMPERATURE):
        return tiny_vision.stock_logprobs(self.stock, turn.context, turn.ids, temperature).tolist()

    def assert_current(self, turn, start=0):
        assert turn.logprobs[start:] == pytest.approx(self.expected(turn)[start:], abs=5e-4)

    def generate_all(self, samples=1):
        contexts = [context for context in self.contexts for _ in range(samples)]
        requests = [replace(SHORT, id=str(n), seed=n, context=it, max_tokens=6) for n, it in enumerate(contexts)]
        return self.generate(*requests)


@pytest.fixture(scope="module", params=SERVED, ids="-".join)
def rig(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TREADLE_REHEARSE", "1")
        patch.setattr(torch.cuda, "is_available", lambda: False)
        if request.param == CAUSAL:
            patch.setattr(api, "check_images", lambda *_: None)
        rig = VisionRig(tmp_path_factory.mktemp("-".join(request.param)), *request.param)
        try:
            rig.run(rig.sync())
            yield rig
        finally:
            rig.server.close()
            rig.loop.close()


def test_logprobs_are_the_stock_models_together_and_from_the_cache(rig):
    """The first two prompts have the same ids and different images."""
    for turn in rig.generate_all(samples=2) + rig.generate_all():
        rig.assert_current(turn)


def test_a_placeholder_that_the_policy_sampled_is_text(rig):
    ids = (PLACEHOLDER + 1, PLACEHOLDER, PLACEHOLDER + 2, PLACEHOLDER, PLACEHOLDER, 40)
    for context in rig.contexts:
        begun = Turn(context, ids, (0.0,) * 6, (0,) * 6, "abort")
        (turn,) = rig.generate(replace(SHORT, context=context, max_tokens=10, begun=begun))
        rig.assert_current(turn, start=6)


def test_scores_are_the_stock_models(rig):
    turns = [Turn(context, (40, PLACEHOLDER, 41, 42), (), (), "stop") for context in rig.contexts]
    scores = rig.run(rig.engine.score(turns, 3))
    assert scores.logprob.tolist() == pytest.approx([it for turn in turns for it in rig.expected(turn, 1)], abs=5e-4)
    assert scores.ids.shape == (4 * len(turns), 3)


@pytest.mark.parametrize("level", [None, 2])
def test_no_features_of_the_old_tower_outlive_a_sync(rig, level):
    rig.generate_all()
    rig.run(rig.sync(level))
    for turn in rig.generate_all():
        rig.assert_current(turn)


@pytest.mark.parametrize(("engine", "family"), [("sglang", "qwen3_vl"), ("vllm", "idefics3")])
def test_a_run_that_trains_the_tower_stays_in_step(cluster, base_config, tmp_path, engine, family):
    """With settings that the server's own processor does not have, and a row without an image."""
    rows = [{"prompt": "Nothing to see."}]
    for n in range(5):
        picture(n, 8 + 4 * n, 16).save(path := tmp_path / f"{n}.png")
        rows.append({"prompt": "What is <image> of?", "images": [str(path)]})
    settings = {"min_pixels": 16, "max_pixels": 64} if "qwen" in family else {"do_image_splitting": False}
    config = base_config | {
        "model": save_model(tmp_path / "model", family),
        "data": {"train": tiny.write_rows(tmp_path / "rows.jsonl", rows), "image": settings},
        "train": {"vision": "train"},
        "ray": {"device": "cpu"},
    }
    result = again(config, "run", *real.launching(engine), "rollout.sleep_level=2")
    assert_in_step(result)
