"""For OpenEnv's own Python: a game of two turns, or an environment of tools, at a port. Two sessions fit at once."""

import sys

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Say(Action):
    message: str


class Heard(Observation):
    text: str
    turn: int


class Echo(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, greeting="Hello"):
        self.turn = 0
        return Heard(text=f"{greeting} {seed}", turn=0)

    def step(self, action):
        self.turn += 1
        reward = sum(map(str.isascii, action.message)) / 8
        return Heard(text="Again", turn=self.turn, reward=reward, done=self.turn == 2)


class Sums(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        server, self.total = FastMCP("sums"), 0

        @server.tool
        def add(amount: int) -> str:
            """Adds to the total."""
            self.total += amount
            return f"Now {self.total}"

        super().__init__(server)

    def reset(self, **_):
        return Observation()

    def _step_impl(self, action, **_):
        raise NotImplementedError

    async def step_async(self, action, **options):
        seen = await super().step_async(action, **options)
        seen.reward, seen.done = (1, True) if self.total == 5 else (0, False)
        return seen


parts = (Echo, Say, Heard) if sys.argv[2] == "echo" else (Sums, CallToolAction, CallToolObservation)
uvicorn.run(create_app(*parts, max_concurrent_envs=2), host="127.0.0.1", port=int(sys.argv[1]), log_level="critical")
