"""Models and environments whose every value can be predicted. Importing it loads no PyTorch."""

import gymnasium as gym
import numpy as np
import onnx
import steadygraph as sg
from gymnasium import spaces


def model(path, text, opset=20, **options):
    header = f'<ir_version: 9, opset_import: ["" : {opset}]>'
    onnx.save(onnx.parser.parse_model(f"{header} toy {text}"), path)
    return sg.load(path, threads=1, **options)


def echo(path, width=1):
    """Its action is the mean of its weights, so an action tells which version chose it."""
    text = f"""(float[batch, 2] obs) => (float[batch, 1] actions)
    <float[{width}] w = {{{", ".join(["0"] * width)}}}> {{
        zero = Sub(obs, obs)
        axis = Constant<value_ints = [1]>()
        column = ReduceSum(zero, axis)
        mean = ReduceMean(w)
        actions = Add(column, mean)
    }}"""
    return model(path, text)


class Counter(gym.Env):
    """Observes its episode and its step. Even episodes terminate and odd ones are truncated."""

    observation_space = spaces.Box(0, np.inf, (2,))
    action_space = spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, length=3, on_step=lambda: None):
        self.length, self.on_step, self.episode = length, on_step, -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.time = self.episode + 1, 0
        return self.observe()

    def step(self, action):
        self.on_step()
        self.time += 1
        over, odd = self.time == self.length, self.episode % 2 == 1
        observation, info = self.observe()
        return observation, float(self.time), over and not odd, over and odd, info

    def observe(self):
        return np.float32([self.episode, self.time]), {"hint": self.time + 1}
