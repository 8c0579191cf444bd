"""Our agents."""

from typing import Any

from steadygraph import agents

from .learner import Learn, serve


def make(task: dict[str, Any]) -> Learn:
    algorithm, settings = getattr(agents, task["algorithm"]), task["settings"]
    agent = algorithm(task["env"], task["envs"], seed=0, threads=task["threads"], **settings)
    return lambda timesteps: agent.learn(timesteps).num_timesteps


if __name__ == "__main__":
    serve(make)
