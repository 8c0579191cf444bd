"""Environments for the agents' tests. Importing it loads no PyTorch, so workers start quickly."""

import copy
import os
import signal
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

VECTOR = spaces.Box(-2, 2, (3,))
PIXELS = spaces.Box(0, 255, (36, 40, 3), np.uint8)
PARTS = spaces.Dict(
    arm=spaces.Box(-1, 1, (2, 2), np.float64),
    camera=spaces.Box(0, 255, (1, 36, 36), np.uint8),
    dials=spaces.MultiDiscrete([2, 3]),
    lights=spaces.MultiBinary(2),
    room=spaces.Discrete(4),
)
CHOICE = spaces.Discrete(3)
CHOICES = spaces.MultiDiscrete([3, 2])
FORCES = spaces.Box(np.float32([-1, 0]), np.float32([0.5, 3]))


class Noise(gym.Env):
    """Everything in it is random, and both kinds of ending are frequent. It keeps its steps."""

    def __init__(self, observation_space=VECTOR, action_space=CHOICE):
        self.observation_space, self.action_space = copy.deepcopy((observation_space, action_space))
        self.steps, self.is_closed = [], False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.observation = self.observation_space.sample()
        return self.observation, {}

    def step(self, action):
        before, self.observation = self.observation, self.observation_space.sample()
        reward, ending = float(np.float32(self.np_random.normal())), self.np_random.integers(8)
        self.steps.append((before, action, reward, self.observation, ending == 0, ending == 1))
        return self.observation, reward, bool(ending == 0), bool(ending == 1), {}

    def close(self):
        self.is_closed = True


class Faulty(Noise):
    """At step `at`, `fault` is given what the step would return, and returns something else."""

    def __init__(self, fault, at=40, **spaces):
        super().__init__(**spaces)
        self.fault, self.at = fault, at

    def step(self, action):
        result = super().step(action)
        return self.fault(result) if len(self.steps) == self.at else result


class EnvironmentBrokeError(Exception):
    pass


def raise_error(result):
    raise EnvironmentBrokeError("the simulator is on fire")


def die(result):
    os.kill(os.getpid(), signal.SIGKILL)


def hang(result):
    time.sleep(60)


class Match(gym.Env):
    """Shows a target for one step, and pays for an action near it. The best return is 0."""

    def __init__(self, action_space, offset=0.0, scale=1.0):
        self.action_space, self.offset, self.scale = action_space, offset, scale
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.action_space.seed(int(self.np_random.integers(2**31)))
        self.target = self.action_space.sample()
        self.observation = np.float32(np.resize(self.target, 2) * self.scale + self.offset)
        return self.observation, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.observation, -float(np.square(action - self.target).sum()), True, False, {}


class Quadrant(gym.Env):
    """Shows a bright square in one quadrant of a noisy image, and pays 1 for naming it."""

    action_space = spaces.Discrete(4)

    def __init__(self, side=36):
        self.side, self.observation_space = side, spaces.Box(0, 255, (side, side, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer, half = int(self.np_random.integers(4)), self.side // 2
        top, left = np.array(divmod(self.answer, 2)) * half + self.np_random.integers(
            half // 2, size=2
        )
        self.image = self.np_random.integers(64, size=self.observation_space.shape, dtype=np.uint8)
        self.image[top : top + half // 2, left : left + half // 2] = 255
        return self.image, {}

    def step(self, action):
        return self.image, float(action == self.answer), True, False, {}
