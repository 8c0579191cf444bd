"""Exports Stable-Baselines3 models, and publishes their weights while they learn."""

from steadygraph.sb3._callback import PublishCallback
from steadygraph.sb3._predictor import LSTM_STATE, export, state_dict

__all__ = ["LSTM_STATE", "PublishCallback", "export", "state_dict"]
