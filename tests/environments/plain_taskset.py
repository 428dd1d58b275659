"""For verifiers' own Python. It says nothing of where it runs, so verifiers' defaults would send it to a cloud."""

import verifiers.v1 as vf

__all__ = ["PlainTaskset"]


class PlainTask(vf.Task[vf.TaskData]):
    @vf.reward(weight=2)
    async def ascii(self, trace: vf.Trace) -> float:
        return sum(map(str.isascii, trace.last_reply or "")) / 8

    @vf.metric
    async def number(self) -> float:
        return self.data.idx


class PlainTaskset(vf.Taskset[PlainTask, vf.TasksetConfig]):
    def load(self):
        return [PlainTask(vf.TaskData(prompt=f"Why {n}?"), self.config.task) for n in range(3)]
