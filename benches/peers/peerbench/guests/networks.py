"""The networks, defined once in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
import torchvision
from torch import nn

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"


@dataclass(frozen=True)
class Network:
    """How to make a network with random weights, and a random batch for it."""

    build: Callable[[], nn.Module]
    sample: Callable[[int], torch.Tensor]
    # The inputs after the first.
    more: Callable[[int], list[torch.Tensor]] = lambda batch: []
    # Hugging Face's models whose checkpoints it takes, in place of random ones.
    pretrained: tuple[str, ...] = ()


def store_as(module: nn.Module, dtype: str) -> nn.Module:
    """Convert the parameters. Buffers such as rotary frequencies would lose too much."""
    for parameter in module.parameters():
        parameter.data = parameter.data.to({"f32": torch.float32, "bf16": torch.bfloat16}[dtype])
    return module


def _mlp(widths: list[int], activation: Callable[[], nn.Module]) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), activation()]
    return layers[:-1]


def _nature() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs, size, stride in [(4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)]:
        layers += [nn.Conv2d(inputs, outputs, size, stride), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), *_mlp([64 * 7 * 7, 512, 6], nn.ReLU))


class _Lstm(nn.Module):
    """One step of a recurrent policy, which also gives its next state."""

    def __init__(self) -> None:
        super().__init__()
        self.memory = nn.LSTM(48, 256)
        self.head = nn.Sequential(*_mlp([256, 128, 12], nn.ELU))

    def forward(self, x: torch.Tensor, *state: torch.Tensor) -> tuple[torch.Tensor, ...]:
        y, (h, c) = self.memory(x[None], tuple(part[None] for part in state))
        return self.head(y[0]), h[0], c[0]


class _ImpalaBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.second(self.first(x.relu()).relu())


def _impala() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise([3, 16, 32, 32]):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(3, 2, 1)]
        layers += [_ImpalaBlock(outputs), _ImpalaBlock(outputs)]
    return nn.Sequential(*layers, nn.Flatten(), nn.ReLU(), *_mlp([32 * 8 * 8, 256, 15], nn.ReLU))


class _Transformer(nn.Module):
    """A policy that attends to its last 32 observations."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(48, 128), nn.Linear(128, 12)
        layers = [
            nn.TransformerEncoderLayer(128, 4, 512, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(3)
        ]
        self.layers = nn.Sequential(*layers)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(self.embed(x))[:, -1])


class _MiniLm(nn.Module):
    def __init__(self) -> None:
        from transformers import BertConfig, BertModel

        super().__init__()
        sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
        self.model = BertModel(BertConfig(**sizes), add_pooling_layer=False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(ids).last_hidden_state


class _DistilGpt2(nn.Module):
    def __init__(self) -> None:
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        self.model = GPT2LMHeadModel(GPT2Config(n_layer=6))

    def forward(self, ids: torch.Tensor, *past: torch.Tensor) -> tuple[torch.Tensor, ...]:
        from transformers import DynamicCache

        cache = DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        logits = self.model(ids, cache, use_cache=True).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


class _SmolLm2(nn.Module):
    def __init__(self) -> None:
        from transformers import AutoConfig, AutoModel

        super().__init__()
        self.model = AutoModel.from_config(AutoConfig.from_pretrained(SMOLLM2), dtype=torch.float32)

    def forward(self, ids: torch.Tensor, *past: torch.Tensor) -> torch.Tensor:
        from transformers import DynamicCache

        cache = DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        hidden = self.model(ids, past_key_values=cache, use_cache=True).last_hidden_state
        return nn.functional.linear(hidden, self.model.embed_tokens.weight)


NETWORKS = {
    "cartpole": Network(
        lambda: nn.Sequential(*_mlp([4, 64, 64, 2], nn.Tanh)),
        lambda batch: torch.randn(batch, 4),
    ),
    "taxi": Network(
        lambda: nn.Sequential(nn.Embedding(500, 10), nn.Flatten(), *_mlp([10, 50, 50, 6], nn.ReLU)),
        lambda batch: torch.randint(500, (batch, 1)),
    ),
    "humanoid": Network(
        lambda: nn.Sequential(*_mlp([376, 256, 256, 17], nn.ReLU)),
        lambda batch: torch.randn(batch, 376),
    ),
    "locomotion": Network(
        lambda: nn.Sequential(*_mlp([235, 512, 256, 128, 12], nn.ELU)),
        lambda batch: torch.randn(batch, 235),
    ),
    "lstm": Network(
        _Lstm,
        lambda batch: torch.randn(batch, 48),
        lambda batch: [torch.randn(batch, 256).tanh() for _ in range(2)],
    ),
    "impala": Network(_impala, lambda batch: torch.rand(batch, 3, 64, 64)),
    "transformer": Network(_Transformer, lambda batch: torch.randn(batch, 32, 48)),
    "nature": Network(_nature, lambda batch: torch.rand(batch, 4, 84, 84)),
    "resnet50": Network(torchvision.models.resnet50, lambda batch: torch.randn(batch, 3, 224, 224)),
    "minilm": Network(_MiniLm, lambda batch: torch.randint(30522, (batch, 128))),
    "distilgpt2": Network(
        _DistilGpt2,
        lambda batch: torch.randint(50257, (batch, 1)),
        lambda batch: [torch.randn(batch, 12, 127, 64) for _ in range(12)],
    ),
    "smollm2": Network(
        _SmolLm2,
        lambda batch: torch.randint(49152, (batch, 1)),
        lambda batch: [torch.randn(batch, 3, 15, 64) for _ in range(60)],
        pretrained=(SMOLLM2, f"{SMOLLM2}-Instruct"),
    ),
    "width100": Network(
        lambda: nn.Sequential(*_mlp([37, 100, 100, 9], nn.Tanh)),
        lambda batch: torch.randn(batch, 37),
    ),
    "width400": Network(
        lambda: nn.Sequential(*_mlp([111, 400, 300, 8], nn.ReLU)),
        lambda batch: torch.randn(batch, 111),
    ),
    "width4096": Network(
        lambda: nn.Sequential(*_mlp([1024, 4096, 4096, 4096, 4096, 1024], nn.ReLU)),
        lambda batch: torch.randn(batch, 1024),
    ),
    "mobilenet": Network(
        torchvision.models.mobilenet_v2, lambda batch: torch.randn(batch, 3, 224, 224)
    ),
}
