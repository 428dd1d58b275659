"""`treadle score`."""

import json
import statistics
from typing import Annotated

import typer

from treadle.cli.arguments import AsJson, DataFile, DataOverrides, notes_on_stderr
from treadle.errors import RunError, printable

Rewards = Annotated[
    list[str],
    typer.Option("--reward", metavar="NAME", help="As in a config: a name, or {name: ..., args: ...}. It can repeat."),
]


def score(file: DataFile, rewards: Rewards, overrides: DataOverrides = None, as_json: AsJson = False) -> None:
    """Try rewards, without a policy, on rows that hold a `completion`."""
    from treadle.config.reading import load_data_config, load_rewards
    from treadle.data.rows import Rows
    from treadle.data.survey import with_completions
    from treadle.rewards.grader import grade

    config = load_data_config(file, overrides or ())
    chosen = load_rewards(rewards)
    scored, failed = [], 0
    with notes_on_stderr():
        written = list(with_completions(Rows([file], config), config))
        if any(reward.learned and reward.learned.local for reward in chosen):
            from treadle.launch.scoring import grade_with_models  # It imports torch.

            episodes = grade_with_models(chosen, written)
        else:
            episodes = grade(chosen, written)
        for (prompt, completion), episode in zip(written, episodes, strict=True):
            scored += [] if episode.reward is None else [episode.reward]
            failed += bool(episode.failures)
            if as_json:
                parts = (
                    {f"rewards/{name}": it for name, it in episode.scores.items()} if len(episode.scores) > 1 else {}
                )
                print(json.dumps({"reward": episode.reward, **parts}))
            else:
                reward = "none" if episode.reward is None else f"{episode.reward:.4g}"
                shown = "failed" if episode.failures else reward
                print(printable(f"line {prompt.line:<6} {shown:>7}  {completion[-60:]!r}  gold: {prompt.answer!s:.40}"))
    if not as_json:
        mean = f"{statistics.fmean(scored):.4g}" if scored else "none"
        print(f"Mean reward {mean}, over {len(scored)} of {len(written)} rows. {failed} failed.")
    if failed == len(written):
        raise RunError("A reward failed on every row.")
