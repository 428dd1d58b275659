"""The keys of an optimizer and its schedule."""

from typing import Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, model_validator

from treadle.config.section import Beta, KeyProblem, Section


class OptimizerConfig(Section):
    name: Literal["adamw", "muon"] = "adamw"
    """`muon` is torch's Muon for the layers' matrices, scaled to suit AdamW's learning rate, and AdamW for the rest."""
    lr: NonNegativeFloat = 1e-6
    """The peak learning rate."""
    min_lr: NonNegativeFloat = 0.0
    """Where a linear or cosine schedule ends."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    momentum: Beta = 0.95
    """Muon's, which is Nesterov's."""
    weight_decay: NonNegativeFloat = 0.0
    """For matrices only: norms and biases do not decay."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Gradients are scaled down to this norm. `null` turns that off."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after the warm-up."""
    warmup: NonNegativeFloat = 0
    """Steps of linear warm-up or, when below 1, their share of the run."""

    @model_validator(mode="after")
    def _falls(self) -> Self:
        if self.name != "muon" and "momentum" in self.changed():
            raise KeyProblem("momentum", "is Muon's. Set `name: muon`, or AdamW's `betas`.")
        if self.min_lr > self.lr:
            raise KeyProblem("min_lr", f"is {self.min_lr}, which is above the peak rate, {self.lr}.")
        if self.min_lr and self.schedule == "constant":
            raise KeyProblem("min_lr", "has no effect on a constant schedule. Use a linear or cosine one.")
        return self


class CriticOptimizerConfig(OptimizerConfig):
    lr: NonNegativeFloat = 1e-5
    """The critic's peak learning rate. The other keys are those of `optimizer`, with their own defaults."""
