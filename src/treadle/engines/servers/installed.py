"""Whether an engine can be launched from a Python, asked without importing it."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from treadle.config.roles import EngineConfig
from treadle.errors import InputError, Unavailable

SUPPORTED = {"sglang": "1.0", "vllm": "0.35"}
# The types of text model whose attention SGLang splits by its `attn_tp_size`. It takes the flag for the others too.
SGLANG_DATA_PARALLEL = """
    deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 glm4_moe glm4_moe_lite glm4v_moe_text glm5_next_text glm_moe_dsa
    qwen2_moe qwen3 qwen3_moe qwen3_next qwen3_vl_text qwen3_vl_moe_text qwen3_5_text qwen3_5_moe_text qwen4_exp_text
    beam exaone_moe falcon_h1 flint gpt_oss hy_v4 kimi_k2 kimi_linear laguna llama4_text longcat_flash mellum
    mimo_v2_flash minimax_m2 minimax_m3_vl_text nemotron_h param2moe sarvam_mla sarvam_moe step3p5 zaya
""".split()  # noqa: SIM905
_ASK = "import importlib.metadata as m, sys; print(m.version(sys.argv[1]))"


def python_of(role: EngineConfig) -> str:
    """Not resolved, since a link's own place is what makes it a virtual environment's."""
    path = Path(role.python or sys.executable).expanduser().absolute()
    return str(path / "bin/python" if path.is_dir() else path)


def check_client(name: str) -> None:
    if importlib.util.find_spec("aiohttp") is None:
        raise Unavailable(
            f"{name}.engine needs aiohttp, which is not installed. Install Treadle with its `servers` extra."
        )


def check_installed(name: str, role: EngineConfig) -> None:
    python, engine, wanted = python_of(role), role.engine, SUPPORTED[role.engine]
    remedy = f"Install `{engine}=={wanted}.*` in an environment of its own, and name its Python in {name}.python."
    try:
        asked = subprocess.run(
            [python, "-P", "-c", _ASK, engine], capture_output=True, text=True, timeout=120, env=own_environment()
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unavailable(f"{name}.python: {python} cannot be run: {getattr(error, 'strerror', error)}.") from None
    if asked.returncode:
        raise Unavailable(f"{name}.engine is {engine}, which {python} does not have. {remedy}")
    if not (found := asked.stdout.strip().rpartition("\n")[2]).startswith(f"{wanted}."):
        raise Unavailable(
            f"{name}.engine is {engine}, and {python} has version {found}, which is not supported. {remedy}"
        )


def check_images(name: str, role: EngineConfig, family: str, cuda: bool) -> None:
    """That a server can be given images. `family` is the whole model's type."""
    if role.engine == "sglang" and family == "gemma3":
        problem = "most of its attention back ends mask Gemma 3's images causally, and the other fails on a mixed batch"
    elif role.engine == "sglang" and not family.startswith("qwen"):
        problem = f"it runs {family} models through transformers, which would take a sampled placeholder for an image"
    elif role.engine == "sglang" and role.urls:
        problem = "only a server that Treadle launches takes them with exact token ids"
    elif role.engine == "vllm" and family == "gemma3" and not (cuda or role.urls):
        problem = "on a CPU it masks Gemma 3's images causally"
    else:
        return
    remedy = "vllm or builtin" if role.engine == "sglang" else "builtin"
    raise InputError(f"{name}.engine is {role.engine}, and a prompt has an image: {problem}. Use {remedy}.")


def own_environment() -> dict[str, str]:
    """This process's, less what would make a server take itself for one of our workers."""
    ours = (
        "RANK",
        "WORLD_SIZE",
        "GROUP_RANK",
        "LOCAL_RANK",
        "LOCAL_WORLD_SIZE",
        "MASTER_",
        "TORCHELASTIC_",
        "RAY_",
        "PYTHON",
    )
    return {name: value for name, value in os.environ.items() if not name.startswith(ours)}
