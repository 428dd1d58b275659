"""Refuses a placement of the roles that cannot work, before any cluster is reached."""

from typing import TYPE_CHECKING

from treadle.config.section import KeyProblem
from treadle.errors import suggest

if TYPE_CHECKING:
    from treadle.config.schema import Config


def check_layout(config: "Config") -> None:
    named = [role for pool in config.colocate or () for role in pool]
    for role in named:
        if role == "teacher" and config.teacher and role not in config.roles:
            raise KeyProblem("colocate", "names `teacher`, which is inside the trainer unless teacher.devices is set.")
        if role not in {*config.roles, "rollout"}:
            raise KeyProblem("colocate", f"names `{role}`, which is no role of this run. {suggest(role, config.roles)}")
        if getattr(config.roles.get(role), "urls", ()):
            raise KeyProblem("colocate", f"names `{role}`, whose servers already run on devices of their own.")
        if named.count(role) > 1:
            raise KeyProblem("colocate", f"names `{role}` twice, but a role has one set of devices.")
    for pool in config.pools:
        for key in ("devices", "nodes"):
            asked = {role: value for role in pool if (value := getattr(config.roles[role], key)) != "auto"}
            if len(set(asked.values())) > 1:
                listing = " and ".join(f"{role}.{key} is {value}" for role, value in asked.items())
                raise KeyProblem("colocate", f"has roles share devices, but {listing}. Make them equal, or use [].")
    if config.runtime == "embedded" and config.on_ray:
        need = f"needs {config.devices} devices" if config.devices > 1 else "sets ray.address"
        need = "has a server for an engine" if config.servers else need
        need = "trains on Megatron" if config.train.backend == "megatron" else need
        raise KeyProblem("runtime", f"is embedded, which is one device in this process, but this run {need}.")
    _check_servers(config)
    if (colocated := config.colocated) and config.rollout.staleness:
        raise KeyProblem("rollout.staleness", "needs engines that run while the trainer does, but they are colocated.")
    if colocated and config.rollout.sleep_level == 0 and config.train.offload is True:
        raise KeyProblem("train.offload", "is true, but with rollout.sleep_level 0 nothing is offloaded. Keep one.")
    if config.sync.transport == "broadcast" and colocated:
        raise KeyProblem("sync.transport", "is broadcast, but NCCL cannot join two processes on one GPU. Use shared.")
    if config.sync.transport == "shared" and not colocated:
        raise KeyProblem("sync.transport", "is shared, but train and rollout are not colocated. Use broadcast.")


def _check_servers(config: "Config") -> None:
    if "rollout" not in config.servers:
        return
    sampling = config.sampling
    if config.rollout.urls and config.sync.transport not in ("auto", "disk"):
        raise KeyProblem("sync.transport", "must be disk for servers that already run.")
    if config.rollout.engine == "vllm" and max(sampling.temperature, config.eval.temperature) > 2:
        raise KeyProblem("rollout.engine", "is vllm, which takes no temperature above 2.")
    if config.rollout.engine == "vllm" and sampling.temperature != 1 and (sampling.top_p < 1 or sampling.top_k):
        raise KeyProblem(
            "sampling.top_k" if sampling.top_k else "sampling.top_p",
            "is set, but vLLM cannot give tempered log-probabilities without truncating them too. "
            "Remove it, or use a temperature of 1 or another engine.",
        )
