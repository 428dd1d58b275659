"""`treadle explain`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from treadle.cli.arguments import AsJson, notes_on_stderr
from treadle.errors import printable


def explain(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")], as_json: AsJson = False
) -> None:
    """Say whether, when and how a run went wrong, and what to try."""
    from treadle.runs.explain import explain

    with notes_on_stderr():
        verdict = explain(run.expanduser())
    print(json.dumps(verdict) if as_json else printable("\n".join(_lines(verdict))))


def _lines(verdict: dict[str, Any]) -> Iterator[str]:
    if not verdict["findings"]:
        yield f"No trouble was found in {verdict['steps']} steps."
    for number, it in enumerate(verdict["findings"], 1):
        yield f"{number}. {it['kind'].replace('_', ' ').capitalize()} from step {it['step']}. {it['evidence']}"
        yield f"   {it['advice']}"
        for episode in it["episodes"] if number == 1 else ():  # The others mostly follow from it.
            scores = [f"{key} {episode[key]:.3g}" for key in ("reward", "advantage", "influence") if _has(episode, key)]
            yield f"   Step {episode['step']}, {', '.join(scores)}:"
            yield f"     {str(episode.get('prompt'))[-100:]!r} -> {str(episode.get('completion'))[:200]!r}"
    yield from (f"The guard, at step {it['step']}: {it['message']}" for it in verdict["guard"])
    if verdict["phrases"]:
        yield "Phrases that rose with the reward:"
    form = "  {phrase!r}: {before:.0%} to {after:.0%} of episodes, reward {reward_with:.3g}, else {reward_without:.3g}"
    yield from (form.format(**it) for it in verdict["phrases"])


def _has(episode: dict[str, Any], key: str) -> bool:
    return isinstance(episode.get(key), int | float)
