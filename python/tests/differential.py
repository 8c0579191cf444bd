"""Builds a random module from a seed, and compares its export with PyTorch.

`python differential.py MINUTES [FIRST_SEED]` tries seed after seed.
"""

import copy
import itertools
import random
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import steadygraph as sg
import torch
from random_layers import ANY, IMAGES, SEQUENCES, Apply
from safetensors.torch import load_file
from torch import nn


class Chain(nn.Module):
    rounding = 0.0
    """The share by which each layer's inputs move at random."""

    def __init__(self, layers):
        super().__init__()
        self.gain, self.layers = nn.Parameter(torch.ones(())), nn.ModuleList(layers)

    def forward(self, x, seen):
        # The gain's gradient passes through every layer.
        x = x * self.gain + seen.any().to(x.dtype) * 0
        for layer in self.layers:
            x = x * (1 + self.rounding * torch.randn_like(x)) if self.rounding else x
            x = layer(x, seen) if isinstance(layer, Apply) else layer(x)
        return x


class Case:
    def __init__(self, seed):
        self.random = r = random.Random(seed)
        torch.manual_seed(seed)
        is_sequence, self.varies = r.random() < 0.45, r.random() < 0.4
        if is_sequence:
            self.shape, self.axis = [2, r.choice([2, 3, 5, 9]), r.choice([2, 3, 6, 8, 20])], 1
        else:
            lengths = [r.choice([4, 5, 7, 10, 13, 20]) for _ in range(r.choice([1, 2, 2, 2, 3]))]
            self.shape, self.axis = [2, r.choice([1, 2, 3, 4, 8]), *lengths], 2
        family = SEQUENCES if is_sequence else IMAGES
        self.module, self.example = Chain([]), self.inputs(self.shape, 1.0)
        shape, depth = self.shape, r.randint(3, 7)
        while len(self.module.layers) < depth:
            maker, is_fixed = r.choice(family if r.random() < 0.65 else ANY)
            if not (is_fixed and self.varies):
                shape = self.extend(maker(r, shape)) or shape

    def extend(self, layer):
        """Keeps the layer if PyTorch can train it here, and gives the new shape."""
        trial = copy.deepcopy(Chain([*self.module.layers, layer]))
        try:
            output = trial(*self.example)
            output.sum().backward()
        except (RuntimeError, ValueError, IndexError, AssertionError):
            return None
        if not (output.ndim > 2 and 0 < output.numel() < 50_000 and output.isfinite().all()):
            return None
        self.module.layers.append(layer)
        return list(output.shape)

    def inputs(self, shape, scale):
        """The mask's last row hides everything."""
        seen = torch.rand(shape[:2]) < 0.7
        seen[-1] = False
        return torch.randn(shape) * scale, seen

    def other_inputs(self, least_batch):
        shape = [self.random.choice([least_batch, 3, 7]), *self.shape[1:]]
        shape[self.axis] += self.random.choice([0, 1, 4]) * self.varies
        return self.inputs(shape, self.random.choice([0.01, 1.0, 1.0, 10.0, 100.0]))

    def export(self, path):
        axes = {"x": {0: "batch"}, "seen": {0: "batch"}}
        for name in ["x", "seen"][: 3 - self.axis] if self.varies else []:
            axes[name][self.axis] = "length"
        sg.export(self.module, self.example, path, dynamic_axes=axes)


def nudged(module, share):
    """A copy whose floats have each moved by about this share."""
    other = copy.deepcopy(module)
    for tensor in other.state_dict().values():
        if tensor.is_floating_point():
            tensor.mul_(1 + share * torch.randn_like(tensor).clamp(-2, 2))
    return other


def assert_close(what, ours, exact, rounded, scale=0.0):
    """`rounded` are PyTorch's results in float32, which show how much rounding can do here."""
    assert ours.shape == exact.shape, f"{what} has the shape {ours.shape} for {exact.shape}"
    rounding = max(float((one - exact).abs().max()) for one in rounded)
    allowed = 1e-4 * max(scale, float(exact.abs().max())) + 10 * rounding + 1e-6
    error = float((ours - exact).abs().max())
    assert error <= allowed, f"{what} is off by {error:.3g}, where {allowed:.3g} is allowed"


def versions(module, x):
    """The module in float64, and then in float32 as it is and with rounding errors of its own."""
    yield copy.deepcopy(module).double(), x.double()
    yield copy.deepcopy(module), x
    for _ in range(2):
        noisy = nudged(module, 2e-7)
        noisy.rounding = 2e-7
        yield noisy, x


@torch.no_grad()
def compare_outputs(module, model, x, seen):
    exact, *rounded = (one.eval()(given, seen) for one, given in versions(module, x))
    ours = model.run({"x": x, "seen": seen})["output"]
    assert_close(f"the output for {list(x.shape)}", torch.tensor(ours), exact, rounded)


def compare_gradients(module, model, x, seen, path):
    target, results = torch.randn_like(copy.deepcopy(module)(x, seen)), []
    for one, given in versions(module, x):
        nn.functional.mse_loss(one(given, seen), target.to(given.dtype)).backward()
        gradients = {name: t.grad for name, t in one.named_parameters() if t.grad is not None}
        results.append(gradients | {n: t for n, t in one.named_buffers() if t.is_floating_point()})
    # After one step, the momentum is the gradient.
    trainer = sg.Trainer(model, "mse", "sgd", lr=0, momentum=0.9)
    trainer.step({"x": x, "seen": seen}, target)
    trainer.save(path)
    saved, exact = load_file(path), results[0]
    scale = max(float(tensor.abs().max()) for tensor in exact.values())
    for name, parameter in module.named_parameters():
        zeros = torch.zeros_like(parameter)
        ours = saved.get(f"steadygraph.optimizer.{name}.momentum_buffer", zeros)
        wanted, *rounded = (result.get(name, zeros) for result in results)
        assert_close(f"the gradient of {name}", ours, wanted, rounded, 0.01 * scale)
    for name in exact.keys() & saved.keys() - dict(module.named_parameters()).keys():
        assert_close(name, saved[name], exact[name], [result[name] for result in results[1:]])


def check(case, folder):
    """Raises an `AssertionError` for a wrong result, and an `sg.Error` for a refusal."""
    # PyTorch's fast path gives NaN for a row that is all padding, and its usual one does not.
    torch.backends.mha.set_fastpath_enabled(False)
    case.export(folder / "model.onnx")
    model, module = sg.load(folder / "model.onnx", threads=1), nudged(case.module, 0.3)
    model.restore(module.state_dict())
    for least_batch in (1, 1, 2):
        x, seen = case.other_inputs(least_batch)
        try:
            copy.deepcopy(module).train(least_batch > 1)(x, seen)
        except (RuntimeError, ValueError):
            x, seen = case.example
        compare_outputs(module, model, x, seen)
    compare_gradients(module, model, x, seen, folder / "trained.safetensors")


def main(minutes, first_seed=0):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    end, counts = time.monotonic() + 60 * minutes, Counter()
    for seed in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(first_seed)):
        case, outcome = Case(seed), "right"
        with tempfile.TemporaryDirectory() as folder:
            try:
                check(case, Path(folder))
            except (AssertionError, sg.Error) as error:
                outcome = "refused" if isinstance(error, sg.Error) else "wrong"
                print(f"seed {seed} is {outcome}: {error}", case.shape, case.module, flush=True)
        counts[outcome] += 1
    print(dict(counts))
    return counts["wrong"]


if __name__ == "__main__":
    sys.exit(bool(main(float(sys.argv[1]), *map(int, sys.argv[2:]))))
