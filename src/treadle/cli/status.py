"""`treadle status`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from treadle.cli.arguments import AsJson
from treadle.errors import printable


def status(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")], as_json: AsJson = False
) -> None:
    """Show how far a run has got, and what it serves."""
    from treadle.runs.folder import read_facts
    from treadle.runs.logs import Logs
    from treadle.runs.services import read_services

    run = run.expanduser()
    facts = read_facts(run)
    live = read_services(run)
    last = (Logs(run).read("metrics") or [{}])[-1]
    ended = "finished" if facts.get("finished") else "stopped"
    state = "running" if live.pop("running") else ended
    report = {
        "state": state,
        "step": last.get("step", 0),
        "steps": facts.get("steps"),
        "reward": last.get("reward"),
        **live,
    }
    print(json.dumps(report) if as_json else printable(_text(report)))


def _text(report: dict[str, Any]) -> str:
    reward = "" if report["reward"] is None else f", reward {report['reward']:.3f}"
    lines = [f"{report['state']}: step {report['step']} of {report['steps']}{reward}"]
    lines += [f"gateway: {report['gateway']}"] if report["gateway"] else []
    for it in report["services"]:
        lines.append(
            f"{it['name']}: {it['state']}  version {it['version']}  load {it['load']}  {it['model']}  {it['url']}"
        )
    return "\n".join(lines)
