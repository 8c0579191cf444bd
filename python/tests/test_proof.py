"""Files that would restore wrongly are refused, and no others."""

import sys

import pytest
import steadygraph as sg
import torch
from torch import nn
from torch.distributions import Bernoulli, Categorical, Normal

ENDINGS = {
    "plain": lambda scores: scores,
    "argmax": lambda scores: scores.argmax(1),
    "categorical": lambda scores: Categorical(logits=scores).sample(),
    "normal": lambda scores: Normal(scores, scores.exp()).rsample().tanh(),
}


def with_stale_row(net, ending):
    """The view follows the weight in PyTorch, and becomes a constant in the file."""
    module = net(lambda self, x: ending(self.fc(x) + 0.1 * x * self.row))
    module.row = module.fc.weight.detach()[0]
    return module


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_stale_view_is_caught_behind_any_ending(export, net, ending):
    with pytest.raises(sg.ExportError, match="disagrees with PyTorch"):
        export(with_stale_row(net, ENDINGS[ending]), torch.zeros(1, 3))


@pytest.mark.filterwarnings("error:.*proven")
def test_sampling_raises_no_false_alarm(export, net):
    def forward(self, x):
        scores = self.fc(x)
        others = Bernoulli(logits=scores).sample(), Normal(scores, 2.0).sample()
        return *(end(scores) for end in ENDINGS.values()), *others, scores * torch.rand_like(x)

    ops = {node.op_type for node in export(net(forward)).graph.node}
    assert {"Multinomial", "ArgMax", "RandomUniformLike"} <= ops


def test_a_draw_that_cannot_be_fixed_is_reported(export, net):
    module = net(lambda self, x: (self.fc(x), torch.randint_like(x, 9)))
    with pytest.warns(UserWarning, match="`output.1` not proven") as caught:
        export(module)
    assert caught[-1].filename.endswith("conftest.py")


def test_a_refusal_leaves_the_older_file_and_the_module(export, net, path):
    path.write_bytes(b"older")
    module = with_stale_row(net, ENDINGS["plain"])
    weight = module.fc.weight.clone()
    with pytest.raises(sg.ExportError):
        export(module)
    assert path.read_bytes() == b"older"
    assert list(path.parent.iterdir()) == [path]
    assert torch.equal(module.fc.weight, weight)
    assert export(module, keep=["fc.weight"]).manifest["frozen"] == ["fc.weight"]


def test_a_copy_made_beforehand_is_caught(export, net):
    module = net(lambda self, x: x @ self.cached + self.fc.bias)
    module.cached = module.fc.weight.detach().t().clone()
    with pytest.raises(sg.ExportError, match=r"`cached` is a copy of `fc\.weight`"):
        export(module)


def test_a_number_cached_on_loading_is_caught(export, net):
    def refresh(module, _=None):
        module.number = module.fc.bias[0].item()

    module = net(lambda self, x: self.fc(x) * self.number)
    module.register_load_state_dict_post_hook(refresh)
    refresh(module)
    with pytest.raises(sg.ExportError, match="disagrees with PyTorch"):
        export(module)


def test_a_branch_on_a_weight_is_refused(export, net):
    module = net(lambda self, x: self.fc(x) if self.fc.bias.sum().item() > 0 else x)
    with pytest.raises(sg.ExportError, match="may not branch"):
        export(module)


def test_a_number_taken_from_a_weight_follows_a_restore(export, net):
    module = net(lambda self, x: self.rnn(x)[0] * self.fc.bias[0].item(), rnn=nn.RNN(3, 3))
    model = sg.load(export(module, x := torch.randn(2, 2, 3)).path)
    module.fc.bias.data += 1
    model.restore(module.state_dict())
    torch.testing.assert_close(torch.tensor(model.run(x)["output"]), module(x).detach())


def test_an_op_that_the_runtime_lacks_is_refused_by_name(export, net, path):
    with pytest.raises(sg.ExportError, match=r"(?s)cannot run.*BitwiseAnd"):
        export(net(lambda self, x: self.fc(x).long() & x.long()))
    assert not path.exists()


@pytest.mark.parametrize(
    "layer",
    [
        nn.AvgPool2d(2, divisor_override=5),
        lambda x: nn.functional.interpolate(x, (2, 3), None, "bilinear", True, antialias=True),
        lambda x: nn.functional.interpolate(x, None, 0.8, "bilinear", antialias=True),
    ],
)
def test_an_op_that_pytorch_mistranslates_is_refused(export, net, layer):
    with pytest.raises(sg.ExportError, match="mistranslates"):
        export(net(lambda self, x: layer(x)), torch.randn(2, 1, 7, 7))


def test_state_kept_in_a_buffer_is_refused(export, net):
    module = net(lambda self, x: self.fc(x) * self.steps.add_(1), steps=nn.Buffer(torch.ones(1)))
    with pytest.raises(sg.ExportError, match="changes `steps`"):
        export(module)
    assert module.steps == 1


def test_an_axis_at_its_limit_is_proven_at_a_smaller_size(export, net, recwarn):
    module = net(lambda self, x: x + self.fc.weight[: x.shape[1], 0])
    export(module, dynamic_axes={"x": {0: "batch", 1: "seq"}})
    assert not [warning for warning in recwarn if "proven" in str(warning.message)]


def test_the_proof_works_without_onnxruntime(export, net, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    export(net(lambda self, x: ENDINGS["categorical"](self.fc(x))))
    with pytest.raises(sg.ExportError, match="disagrees with PyTorch"):
        export(with_stale_row(net, ENDINGS["plain"]))


def test_amplified_rounding_raises_no_false_alarm(export, net):
    export(net(lambda self, x: (1e4 * self.fc(x).tanh()).sin()), torch.randn(50, 3))


def test_a_module_that_reads_its_checkpoints_version_is_proven(export):
    class Versioned(nn.Linear):
        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            assert metadata["version"] == 1
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    export(Versioned(3, 2))
