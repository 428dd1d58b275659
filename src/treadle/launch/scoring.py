"""`treadle score` with rewards whose model has to be loaded. They all run in this process."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from treadle.config import load_config
from treadle.config.rollout import RewardConfig
from treadle.launch.inputs import Lengths
from treadle.launch.revisions import Pinning, pinned
from treadle.launch.rewards import find_graders, local_rewards
from treadle.launch.roles import start_roles
from treadle.records import Episode, Prompt
from treadle.rewards.grader import grade
from treadle.runtime.workers import Restarts


def grade_with_models(rewards: Sequence[RewardConfig], written: Sequence[tuple[Prompt, str]]) -> Iterator[Episode]:
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="treadle-"))
        # There is no policy, but a config needs one. Only the roles that grade are started.
        config = load_config({"model": scratch, "output_dir": scratch, "rewards": rewards}, trains=False)
        config, _ = pinned(config.on_one_device, Pinning.temporary(config, stack, resumes=False), training=False)
        local = local_rewards(config, config.tasks[""], find_graders(config))
        roles = start_roles(config, config.roles_that("grades"), Lengths(0, 0), Restarts(0), stack)
        yield from grade(rewards, written, local, roles.groups)
