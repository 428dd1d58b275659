"""Linear attention over a packed tree: each run of tokens starts from the state in which its prefix ended.

The stock layer does the arithmetic, with the kernels that transformers gives it.
Gradients flow back through the states.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from treadle.compat.torch import wrap_forward
from treadle.compat.transformers import LinearState
from treadle.records import Branch

Run = tuple[int, int]  # Where it starts and ends in the packed batch.
NO_PREFIX = -1


def follow_trees(layers: Sequence[nn.Module]) -> None:
    """From now on they heed a pass's `plan`. Without one, they are as they were."""
    for layer in layers:
        wrap_forward(layer, torch.compiler.disable(_forward))


def schedule(branches: Sequence[Branch]) -> list[tuple[int, list[Run]]]:
    """The calls of a layer, in order: each is the token that its runs follow, and those runs.

    A branch is cut wherever another leaves it. Runs that nothing follows need no final state, so they can be padded,
    and those that follow the same token share a call.
    """
    ends = list(itertools.accumulate(branch.length for branch in branches))
    follows = {
        end - branch.length: int(branch.path[-branch.length - 1]) if len(branch.path) > branch.length else NO_PREFIX
        for end, branch in zip(ends, branches, strict=True)
    }
    cuts = sorted({0, *ends, *(token + 1 for token in follows.values())})
    runs = {(start, end): follows.get(start, start - 1) for start, end in itertools.pairwise(cuts)}
    followed = set(runs.values())
    inner, leaves = [], defaultdict(list)
    for run, token in runs.items():
        if run[1] - 1 in followed:
            inner.append((token, [run]))
        else:
            leaves[token].append(run)
    return [*inner, *leaves.items()]


def _forward(forward: Callable[..., Tensor], hidden_states: Tensor, plan: Any = None, **options: Any) -> Tensor:
    if plan is None:
        return forward(hidden_states, **options)
    calls = schedule(plan.branches)
    runs = sorted(run for _, some in calls for run in some)
    inputs = dict(zip(runs, hidden_states[0].split([end - start for start, end in runs]), strict=True))
    states = {NO_PREFIX: LinearState()}  # By the token that each is after.
    outputs: dict[Run, Tensor] = {}
    for token, some in calls:
        state = states[token].repeated(len(some))
        rows = forward(pad_sequence([inputs[run] for run in some], batch_first=True), cache=state)
        outputs |= {run: row[: len(inputs[run])] for run, row in zip(some, rows, strict=True)}
        if len(some) == 1:
            states[some[0][1] - 1] = state
    return torch.cat([outputs[run] for run in runs])[None]
