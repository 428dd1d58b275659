"""Turns attempts into scored episodes: when each reward is called, and how their answers add up."""

import asyncio
import contextlib
import copy
import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from typing import Any

from treadle.chat.formats import format_of
from treadle.chat.messages import text_of
from treadle.chat.replies import Completion, ReplyReader
from treadle.config.learned import JudgeConfig
from treadle.config.rollout import RewardConfig, labels_of
from treadle.errors import InputError, RunError, suggest
from treadle.records import Episode, Group, Prompt, Turn
from treadle.rewards import styles
from treadle.rewards.api_judge import ApiJudge
from treadle.rewards.code import check_tests
from treadle.rewards.judge import Submission, Verdict
from treadle.rewards.learned import LocalReward, check_rows, conversation
from treadle.rewards.styles import Detokenizer, RewardCall, RewardOptions, Score, Signature
from treadle.runtime.workers import WorkerGroup
from treadle.system.pool import ProcessError, ProcessLost, ProcessPool

log = logging.getLogger(__name__)

Result = tuple[list[Score], str | None]  # A score for each sample, or else what went wrong.


class RewardPool(ProcessPool):
    def __init__(self, config: RewardConfig) -> None:
        arguments = (config.name, RewardOptions(config.args, config.key, config.completions))
        super().__init__(f"The reward `{config.reference}`", "treadle.rewards.worker", arguments, config.workers)
        self._config = config
        # A thread for each worker, so that a call has a worker to itself, and its clock starts only once it has.
        self._threads = ThreadPoolExecutor(config.workers, "treadle-reward")

    def start(self) -> Signature:
        """Load the function in every worker."""
        with contextlib.ExitStack() as stack:
            workers = [stack.enter_context(self.worker()) for _ in range(self._config.workers)]
            try:
                signatures = [worker.wait(worker.loaded) for worker in workers]
            except ProcessError as error:
                raise InputError(f"{self.name}: {error}") from None
        return signatures[0]

    async def call(self, call: RewardCall) -> Result:
        return await asyncio.wrap_future(self._threads.submit(self._call, call))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        super().close()

    def _call(self, call: RewardCall, lost: ProcessLost | None = None) -> Result:
        try:
            with self.worker(new=lost is not None) as worker:
                worker.wait(worker.loaded)
                result: Result = worker.wait(worker.call(call), self._config.timeout), None
        except ProcessLost as error:
            return ([], str(error)) if lost else self._call(call, error)  # A call that loses two is itself the cause.
        except ProcessError as error:
            result = [], str(error)
        if lost:
            log.warning(f"{self.name}: {lost} A new one redid its call.", extra={"event": "reward_worker"})
        return result


class RewardGrader:
    def __init__(
        self,
        rewards: Sequence[RewardConfig],
        decoder: Detokenizer,
        max_tokens: int,
        steps: int = 0,
        seed: int = 0,
        local: Mapping[int, LocalReward] = {},
    ) -> None:
        """`local` has, by their places in `rewards`, those whose model the run loads."""
        self._max_tokens = max_tokens
        self._steps = steps
        self._seed = seed
        self._decoder = decoder
        self._rewards = dict(zip(labels_of(rewards), rewards, strict=True))
        self._local = {label: local[at] for at, label in enumerate(self._rewards) if at in local}
        self._replicas: Mapping[str, WorkerGroup[Any]] = {}
        self._judges: dict[str, ApiJudge] = {}
        self._pools: dict[str, RewardPool] = {}
        self._signatures: dict[str, Signature] = {}
        self._warned: set[str] = set()

    def start(self) -> None:
        for label, reward in self._rewards.items():
            learned = reward.learned
            if learned is None:
                self._pools[label] = RewardPool(reward)
                self._signatures[label] = self._pools[label].start()
            elif isinstance(learned, JudgeConfig) and learned.url:
                self._judges[label] = ApiJudge(learned, reward.timeout)

    def connect(self, replicas: Mapping[str, WorkerGroup[Any]]) -> None:
        """To the workers of each role, whenever they have been started."""
        self._replicas = replicas

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for pool in self._pools.values():
                stack.callback(pool.close)
            for judge in self._judges.values():
                stack.callback(judge.close)

    def signature_of(self, label: str) -> Signature | None:
        """A reward that is a model has none."""
        return self._signatures.get(label)

    def only(self, label: str) -> "RewardGrader":
        """A view with one of the rewards, on the same workers. Its failures neither stop anything nor are logged."""
        view, reward = copy.copy(self), self._rewards[label]
        view._rewards = {
            label: reward.model_copy(update={"on_failure": "skip"}) if reward.on_failure == "stop" else reward
        }
        view._signatures = {name: it for name, it in self._signatures.items() if name == label}
        view._judges = {name: it for name, it in self._judges.items() if name == label}
        view._local, view._warned = {}, {label}
        return view

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Refuse a file that cannot give some reward what it needs. A column that only some rows lack is None."""
        file = prompts[0].file
        columns = {column: None for prompt in prompts for column in prompt.row}
        values = styles.values_of(prompts[0], Episode((Turn((), (), (), (), "stop"),)), self._decoder, 0)
        offered = {*styles.columns_of(columns), *values}
        unanswered = [prompt.line for prompt in prompts if prompt.answer is None]
        for label, reward in self._rewards.items():
            if learned := reward.learned:
                check_rows(label, learned, prompts)
            elif reward.name == "code":
                check_tests(prompts)
        for label, signature in self._signatures.items():
            if missing := signature.required - offered:
                raise InputError(
                    f"The reward `{label}` takes `{min(missing)}`, which is not in its `args`, not a column of {file} "
                    f"and not a value that Treadle passes. {suggest(min(missing), offered)}"
                )
            if unanswered and signature.required & {"answer", "ground_truth", "solution"}:
                if len(unanswered) == len(prompts):
                    raise InputError(
                        f"{file}: the reward `{label}` needs a gold answer, but no row has one. The columns are: "
                        f"{', '.join(sorted(columns))}. Call one of them answer, or name it in data.columns.answer."
                    )
                log.warning(
                    f"{file}: {len(unanswered)} rows have no gold answer, from line {unanswered[0]} on. "
                    f"The reward `{label}` is given None for them."
                )

    async def __call__(self, prompt: Prompt, episode: Episode) -> Episode:
        return (await self._graded(Group(0, prompt, (episode,)), batch=False)).episodes[0]

    async def together(self, group: Group, evaluating: bool = False) -> Group:
        group = await self._graded(group, batch=True)
        for label, judge in self._judges.items():
            group = self._with_verdicts(group, label, await judge.grade(self._submission(group, label, evaluating)))
        return group

    def finish(self, groups: Sequence[Group], evaluating: bool = False) -> list[Group]:
        for label, reward in self._local.items():
            submissions = [self._submission(group, label, evaluating) for group in groups]
            verdicts = reward.grade(submissions, self._replicas[reward.role])
            groups = [self._with_verdicts(group, label, it) for group, it in zip(groups, verdicts, strict=True)]
        return list(groups)

    def _submission(self, group: Group, label: str, evaluating: bool) -> Submission:
        """An evaluation never ranks, since the mean of a ranking is the same for any weights."""
        prompt, learned, conversations = group.prompt, self._rewards[label].learned, []
        place = list(self._rewards).index(label)  # A label may change at a resume.
        assert learned
        for episode in _played(group).values():
            values = styles.values_of(prompt, episode, self._decoder, self._max_tokens)
            conversations.append(conversation(episode.history or prompt.messages, values[learned.reads]))
        return Submission(prompt, conversations, None if evaluating else f"{self._seed}/{place}/{group.draw}")

    def _with_verdicts(self, group: Group, label: str, verdicts: Sequence[Verdict]) -> Group:
        episodes = list(group.episodes)
        for at, verdict in zip(_played(group), verdicts, strict=True):
            if isinstance(verdict, str):
                episodes[at] = self._with(episodes[at], label, self._failed(label, group.prompt, verdict), verdict)
            else:
                episodes[at] = self._with(episodes[at], label, Score(verdict), None)
        return replace(group, episodes=tuple(episodes))

    async def _graded(self, group: Group, batch: bool) -> Group:
        labels = [label for label, signature in self._signatures.items() if signature.batch == batch]
        played = _played(group)
        if not (labels and played):
            return group
        samples = [styles.values_of(group.prompt, it, self._decoder, self._max_tokens) for it in played.values()]
        step = min((version for it in played.values() for version in it.turns[0].versions[:1]), default=0)
        calls = []
        for label in labels:
            selected: list[styles.Values] = [styles.select(values, self._signatures[label]) for values in samples]
            calls.append(self._pools[label].call(RewardCall(selected, group.draw, step, self._steps)))
        for label, (scores, failure) in zip(labels, await asyncio.gather(*calls), strict=True):
            if failure:
                scores = [self._failed(label, group.prompt, failure)] * len(played)
            for at, score in zip(played, scores, strict=True):
                played[at] = self._with(played[at], label, score, failure)
        return replace(group, episodes=tuple(played.get(at, it) for at, it in enumerate(group.episodes)))

    def _with(self, episode: Episode, label: str, score: Score, failure: str | None) -> Episode:
        scores = {**episode.scores, label: score.value, **{f"{label}/{name}": it for name, it in score.parts.items()}}
        scores = {name: scores[name] for name in (*self._rewards, *scores) if name in scores}  # In the config's order.
        failures = {**episode.failures, **({label: failure} if failure else {})}
        reward = episode.reward
        if score.value is not None:
            reward = (reward or 0.0) + self._rewards[label].weight * score.value
        if any(scores[failed] is None for failed in failures):
            reward = None
        return replace(episode, reward=reward, scores=scores, failures=failures)

    def _failed(self, label: str, prompt: Prompt, failure: str) -> Score:
        event = f"The reward `{label}` failed on {prompt.file}:{prompt.line}"
        policy = self._rewards[label].on_failure
        if policy == "stop":
            raise RunError(f"{event}, and its on_failure is stop.\n{failure}")
        if label not in self._warned:
            self._warned.add(label)
            log.warning(f"{event} (on_failure: {policy}). More failures are only counted.\n{failure}")
        return Score(None if isinstance(policy, str) else policy)


def _played(group: Group) -> dict[int, Episode]:
    """By their places, the episodes that have something to grade."""
    return {at: it for at, it in enumerate(group.episodes) if it.turns and "agent" not in it.failures}


_AT_ONCE = 1024
_SPECIAL = re.compile(r"<\|\w+\|?>|<\w+\|>|\[/?[A-Z]+]")


class Bytes:
    """For text with no model: each byte is an id, and the text itself shows its format."""

    def verbatim(self, ids: Sequence[int]) -> str:
        return bytes(ids).decode()

    def completion(self, turn: Turn, prompt: str, prefill: str) -> Completion:
        text = self.verbatim(turn.ids)
        form = format_of("", text)
        delimiters = [token for token in set(_SPECIAL.findall(text)) if form.mentions(token)]
        return ReplyReader(form, prompt, prefill, delimiters=delimiters).completion(text)


def grade(
    rewards: Sequence[RewardConfig],
    written: Sequence[tuple[Prompt, str]],
    local: Mapping[int, LocalReward] = {},
    replicas: Mapping[str, WorkerGroup[Any]] = {},
) -> Iterator[Episode]:
    longest = max(len(completion.encode()) for _, completion in written)
    with closing(RewardGrader(rewards, Bytes(), max(longest, 1), local=local)) as grader:
        grader.start()
        grader.connect(replicas)
        grader.check([prompt for prompt, _ in written])
        remaining = iter(written)
        while some := list(itertools.islice(remaining, _AT_ONCE)):
            yield from (group.episodes[0] for group in grader.finish(asyncio.run(_all(grader, some))))


async def _all(grader: RewardGrader, written: Iterable[tuple[Prompt, str]]) -> list[Group]:
    async def one(prompt: Prompt, completion: str) -> Group:
        asked = "\n".join(text_of(message["content"]) for message in prompt.messages)
        turn = Turn(tuple(asked.encode()), tuple(completion.encode()), (), (), "stop")
        episode = await grader(prompt, Episode((turn,)))
        return await grader.together(Group(prompt.line, prompt, (episode,)))

    return await asyncio.gather(*itertools.starmap(one, written))
