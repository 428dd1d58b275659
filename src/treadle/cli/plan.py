"""`treadle plan`."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from treadle.cli.arguments import AsJson, ConfigFile, Overrides, notes_on_stderr
from treadle.errors import InputError, printable

Memory = Annotated[str | None, typer.Option(metavar="SIZE", help="Plan for GPUs of this size, such as 80GiB.")]
HostMemory = Annotated[str | None, typer.Option(metavar="SIZE", help="The host memory of one node with GPUs.")]
NodeDevices = Annotated[int, typer.Option(metavar="N", min=1, help="The GPUs in one node.")]


def plan(
    config: ConfigFile,
    overrides: Overrides = None,
    device_memory: Memory = None,
    node_devices: NodeDevices = 8,
    host_memory: HostMemory = None,
    as_json: AsJson = False,
) -> None:
    """Check a config, and show its layout, batches and memory. No weights are loaded."""
    from treadle.config import load_config

    checked = load_config(config, overrides or ())
    memory, host = _bytes("--device-memory", device_memory), _bytes("--host-memory", host_memory)
    from treadle.launch.plan import make_plan

    with notes_on_stderr():
        made = make_plan(checked, memory, node_devices, host)
    print(json.dumps(made) if as_json else printable("\n".join(_lines(made))))


def _bytes(flag: str, size: str | None) -> int | None:
    """Parse a size. GB is read as GiB, since a GPU that is sold as 80 GB has 80 GiB."""
    if size is None:
        return None
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *(?:([mgt])i?b?)?", size.strip().lower())
    if not found or not float(found[1]):
        raise InputError(f"{flag} is `{size}`, but should be a size such as 80GiB.")
    return int(float(found[1]) * 1024 ** (2 + "mgt".index(found[2] or "g")))


def _gib(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _lines(made: dict[str, Any]) -> Iterator[str]:
    batch = made["batch"]
    device = "GPU" if made["device"] == "gpu" else "CPU worker"
    yield "{model}: {parameters:,} parameters, {trained_parameters:,} trained, in {precision}.".format(**made)
    where = {"embedded": "in one process", "ray": "on Ray", "torchrun": "on torchrun"}[made["runtime"]]
    yield f"\nLayout ({where})"
    for pool in made["pools"]:
        yield f"  {' and '.join(pool['roles'])}: {_count(pool['devices'], device)} on {_count(pool['nodes'], 'node')}"
    yield "\nBatches"
    rows, trained = batch["layout"], "completions" if batch["layout"] == "prompts" else batch["layout"]
    if rows == "prompts":
        yield (
            f"  A step draws {_count(batch['prompts'], 'prompt')} of about {batch['prompt_tokens']:,} tokens, and "
            f"samples {batch['samples']} of each: {batch['completions']:,} completions of up to "
            f"{batch['max_tokens']:,} tokens."
        )
    else:
        yield f"  A step draws {_count(batch['prompts'], rows[:-1])}, of about {batch['step_tokens']:,} tokens in all."
    yield (
        f"  It makes {_count(batch['updates'], 'optimizer update')} of {batch['completions'] / batch['updates']:g} "
        f"{trained}, split across {_count(batch['data_parallel'], 'data-parallel rank')}."
    )
    yield f"  In {_count(batch['steps'], 'step')}, that is {batch['epochs']:.3g} epochs of {batch['rows']:,} {rows}."
    yield "\nSettings"
    yield "  " + " ".join(f"train.{key}={json.dumps(value)}" for key, value in made["settings"].items())
    if cache := made["cache"]:
        sequences = f"{_count(cache['sequences'], 'sequence')} of the full {cache['sequence_tokens']:,}"
        yield f"  An engine's KV cache holds {cache['tokens']:,} tokens: {sequences}."
    yield from _memory(made, device)


def _listing(parts: dict[str, int]) -> str:
    listing = ", ".join(f"{name} {size / 2**30:.2f}" for name, size in parts.items())
    return f"{sum(parts.values()) / 2**30:>8.2f}  {listing}".rstrip()


def _memory(made: dict[str, Any], device: str) -> Iterator[str]:
    yield f"\nMemory of one {device}, estimated, in GiB"
    width = max(8, *map(len, made["memory"]))
    for role, phases in made["memory"].items():
        yield from (f"  {role:<{width}} {phase:<9}{_listing(parts)}" for phase, parts in phases.items())
    if host := made["host_memory"]:
        yield "\nHost memory of one of the trainer's nodes, in GiB. All but the processes' is pinned"
        yield f"{'':<{width + 12}}{_listing(host)}"
    yield f"\nA checkpoint takes {_gib(made['checkpoint_bytes'])} on disk, and as much host memory across the nodes."
    where = "a GPU's" if made["device"] == "gpu" else "this machine's"
    verdict = "fits" if made["peak_bytes"] <= made["device_memory_bytes"] else "does not fit"
    yield f"The peak is {_gib(made['peak_bytes'])}, which {verdict} in {where} {_gib(made['device_memory_bytes'])}."
    have = made["host_memory_bytes"]
    if have and sum(host.values()) > have:
        yield f"A node needs {_gib(sum(host.values()))} of host memory, which does not fit in its {_gib(have)}."
    if made["alternatives"]:
        yield "These overrides compute the same, and fit:"
        yield from (f"  {' '.join(it['overrides'])}  ({_gib(it['peak_bytes'])})" for it in made["alternatives"])
    elif not made["fits"]:
        yield "Try train.lora={}, a smaller model or fewer tokens. --device-memory plans for GPUs."
