"""The check of constrained decoding."""

from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from treadle.chat.grammar import is_installed
from treadle.config import load_config
from treadle.config.roles import RolloutConfig
from treadle.doctor.models import stock_model, tiny_run
from treadle.doctor.runner import Failed, Skipped, within
from treadle.engines.builtin.engine import BuiltinEngine
from treadle.launch.specs import trainer_spec
from treadle.records import Grammar, Request
from treadle.system.threads import Background
from treadle.trainer.torch.rank import TrainerRank

LENGTH = 4


def constrained(folder: Path) -> str:
    """The engine may write only digits. It and the trainer must then have transformers' distribution over those."""
    if not is_installed():
        raise Skipped("llguidance is not installed")
    pieces = {piece: index for index, piece in enumerate(["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    core = Tokenizer(models.BPE(pieces, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    config = load_config(tiny_run(folder, "unused"), ["precision=fp32"])
    rank = TrainerRank(trainer_spec(config, steps=1))
    request = Request("", (5, 6), 0, LENGTH, grammar=Grammar("start: /[0-9]{9}/", ends=True))
    with closing(Background()) as background:
        engine = BuiltinEngine(rank.policy, str, RolloutConfig(max_running=8), 128, background, tokenizer=tokenizer)
        turn = background.run(engine.generate(request))
    if not (text := str(tokenizer.decode(turn.ids))).isdigit():
        raise Failed(f"it wrote {text!r}, where only digits were allowed")
    logits = stock_model(config.model)(torch.tensor([turn.context + turn.ids[:-1]])).logits[0, -LENGTH:].detach()
    expected = logits[:, [pieces[str(n)] for n in range(10)]].log_softmax(1)[range(LENGTH), list(map(int, text))]
    gaps = torch.tensor(np.array([turn.logprobs, rank.score([turn]).logprob])) - expected
    return within("the largest gap to transformers", gaps.abs().max().item(), 1e-3)
