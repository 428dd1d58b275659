"""A task: what plays, grades and teaches some prompts. A run has its own, and one for each source of a mixture."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

from treadle.config.data import SourceConfig
from treadle.config.roles import Role, RolloutConfig
from treadle.config.rollout import CodeConfig, RewardConfig, labels_of, numbered, reference_to

ENTRY_POINTS = ("agent", "tools", "environment")


@dataclass(frozen=True)
class Task:
    """Each part comes with the key that set it, so tasks that have the same key share it."""

    name: str  # Of its source. The run's own is empty.
    rewards: tuple[RewardConfig, ...]
    rewards_key: str
    code: Any  # Of its agent, tools or environment, if its episodes are more than one completion.
    code_key: str | None
    teacher: str | None  # A role.
    key: str = ""  # Of its source, with a dot after it.
    weight: float = 1

    @property
    def entry_point(self) -> str | None:
        return self.code_key and self.code_key.rpartition(".")[2]

    @property
    def self_contained(self) -> bool:
        """Whether its code makes its own prompts of a row and gives its own reward, as tools do not."""
        return self.entry_point in ("agent", "environment")

    @property
    def rewarded(self) -> bool:
        only_plays = _bare(self.code) == "swift" and getattr(self.code, "args", {}).get("reward_weight") == 0
        return bool(self.rewards) or (self.self_contained and not only_plays)

    def for_source(self, name: str, number: int, source: SourceConfig) -> Self:
        """From the run's own."""
        key = f"data.train.{number}."
        task = replace(self, name=name, key=key, weight=source.weight)
        if source.rewards is not None:
            task = replace(task, rewards=source.rewards, rewards_key=f"{key}rewards")
        if entry_point := entry_point_of(source):
            task = replace(task, code=getattr(source, entry_point), code_key=key + entry_point)
        return replace(task, teacher=f"teacher.{name}") if source.teacher else task

    def users_code(self) -> dict[str, Any]:
        """The functions, classes and files that it names, by their keys."""
        named = {f"{self.rewards_key}.{at}": reward.name for at, reward in enumerate(self.rewards)}
        if self.entry_point == "tools":
            return named | {f"{self.code_key}.{at}": _bare(tool) for at, tool in enumerate(self.code)}
        return named | ({self.code_key: _bare(self.code)} if self.code_key else {})

    def as_references(self) -> dict[str, Any]:
        """Keys and values that name its code as text. A function's other settings, which can be anything, go."""
        rewards = tuple(it if it.learned else RewardConfig(name=it.reference) for it in self.rewards)
        if not self.code_key:
            return {self.rewards_key: rewards}
        if self.entry_point == "tools":
            return {self.rewards_key: rewards, self.code_key: tuple(reference_to(_bare(it)) for it in self.code)}
        return {self.rewards_key: rewards, self.code_key: reference_to(_bare(self.code))}


def _bare(code: Any) -> Any:
    return code.name if isinstance(code, CodeConfig) else code


def entry_point_of(section: object) -> str | None:
    return next((key for key in ENTRY_POINTS if getattr(section, key)), None)


def grading_roles(tasks: Iterable[Task], rollout: RolloutConfig, taken: Collection[str]) -> list[Role]:
    """One for each model that a reward loads, named by the reward's label. It is beside the engine unless placed."""
    roles: dict[object, Role] = {}
    for key, rewards in {task.rewards_key: task.rewards for task in tasks}.items():
        for at, (label, reward) in enumerate(zip(labels_of(rewards), rewards, strict=True)):
            args = reward.learned
            if not (args and args.local and args.model):
                continue
            if first := roles.get(args.loading):
                roles[args.loading] = replace(first, also=(*first.also, f"{key}.{at}.args"))
                continue
            name = numbered(label, {*taken, *(role.name for role in roles.values())})
            beside = None if args.devices or rollout.urls else "rollout"
            section = args.model_copy(update={"devices": args.devices or rollout.devices})
            model = at_revision(args.model, args.revision)
            roles[args.loading] = Role(name, "grades", model, section, f"{key}.{at}.args", beside=beside)
    return list(roles.values())


def at_revision(model: str, revision: str | None) -> str:
    return f"{model}@{revision}" if revision else model
