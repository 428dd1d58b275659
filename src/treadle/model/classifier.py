"""A stock sequence classifier of one label, from any family: all that can be known without its weights."""

from dataclasses import dataclass
from typing import Any

from transformers import AutoModelForSequenceClassification, AutoTokenizer

from treadle.errors import InputError
from treadle.model.loading import ModelSource, find_config, load_part


@dataclass(frozen=True)
class ClassifierSource(ModelSource):
    @property
    def auto_class(self) -> Any:
        return AutoModelForSequenceClassification

    @property
    def context(self) -> int | None:
        """RoBERTa's positions start at 2, which only its tokenizer knows."""
        positions, known = super().context, self.tokenizer.model_max_length
        return known if positions and positions - 2 == known else positions


def is_classifier(config: Any) -> bool:
    return any("SequenceClassification" in name for name in config.architectures or ())


def find_classifier(reference: str, trust_remote_code: bool = False, needs_tokenizer: bool = True) -> ModelSource:
    """Unless it `needs_tokenizer`, it has none, and is good only for its sizes."""
    reference, config = find_config(reference, trust_remote_code, needs_tokenizer)
    if not (is_classifier(config) or "AutoModelForSequenceClassification" in getattr(config, "auto_map", ())):
        kind = next(iter(config.architectures or ()), f"{config.model_type} model")
        raise InputError(
            f"model: {reference} is a {kind}, not a sequence classifier. "
            "`algorithm.name: reward_model` trains one, and a language model can be a `judge`."
        )
    if config.num_labels != 1:
        raise InputError(
            f"model: {reference} is a classifier of {config.num_labels} labels, and a score is one number."
        )
    tokenizer = load_part(AutoTokenizer, reference, trust_remote_code) if needs_tokenizer else None
    if tokenizer is not None and not tokenizer("a", add_special_tokens=False)["input_ids"]:
        raise InputError(f"model: {reference} has no tokenizer files.")
    return ClassifierSource(reference, trust_remote_code, config.get_text_config(), tokenizer, frozenset())
