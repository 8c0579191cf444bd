"""What the manifest says about checkpoints."""

from fnmatch import fnmatchcase

import pytest
import torch
import transformers
from steadygraph._exporter.hub import wildcards
from steadygraph.language import CachedLanguageModel
from torch import nn


def passed_over(manifest, key):
    return any(fnmatchcase(key, pattern) for pattern in manifest["unused"])


def test_every_tensor_has_its_role(export, net):
    def forward(self, x):
        return (self.norm(self.fc(x)) * self.table + self.mask + self.plain).softmax(-1)

    module = net(
        forward,
        norm=nn.BatchNorm1d(3),
        critic=nn.Linear(3, 1, bias=False),
        mask=nn.Buffer(torch.tensor([0, 0, -torch.inf])),
        table=nn.Buffer(torch.rand(3), persistent=False),
        spare=nn.Buffer(torch.rand(3), persistent=False),
        plain=torch.rand(3),
    )
    file = export(module)
    assert file.manifest == {
        "version": 1,
        "parameters": ["fc.weight", "fc.bias", "norm.weight", "norm.bias"],
        "buffers": ["mask", "norm.running_mean", "norm.running_var"],
        "frozen": ["table"],
        "ties": {},
        "unused": ["norm.num_batches_tracked", "critic.weight", "spare"],
        "prefixes": [],
        "infinite": ["mask"],
        "nodes": len(file.graph.node),
    }


def test_ties_come_from_memory_and_never_from_values(export, net):
    def forward(self, x):
        return self.equal(self.shared(self.same(self.fc(x)))) + self.alias

    module = net(forward, **{name: nn.Linear(3, 3, False) for name in ("same", "shared", "equal")})
    module.same.weight = module.fc.weight
    module.shared.weight = nn.Parameter(module.fc.weight.data)
    module.equal.weight = nn.Parameter(module.fc.weight.data.clone())
    module.alias = module.fc.bias.detach()
    file = export(module)
    assert file.manifest["ties"] == {"same.weight": "fc.weight", "shared.weight": "fc.weight"}
    assert set(file.initializers) == {"fc.weight", "fc.bias", "equal.weight"}


def test_wrappers_are_found_past_frozen_tensors(export, net):
    inner = nn.Sequential(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)))
    module = net(lambda self, x: self.fc(x * self.scale), fc=inner, scale=nn.Buffer(torch.ones(3)))
    manifest = export(module, keep=["scale"], ignore=["critic"]).manifest
    assert manifest["prefixes"] == ["fc.", "fc.0."]
    assert manifest["frozen"] == ["scale"]
    assert passed_over(manifest, "fc.critic.0.weight")
    assert not passed_over(manifest, "fc.critic2.weight")


def test_a_prefix_can_be_declared(export, net):
    module = net(lambda self, x: self.fc(x), other=nn.Linear(1, 1))
    manifest = export(module, prefix="fc", keep="bias").manifest
    assert (manifest["prefixes"], manifest["frozen"]) == (["fc."], ["fc.bias"])


def test_a_transformers_model_declares_its_own_checkpoints(path, read):
    config = transformers.GPT2Config(vocab_size=11, n_positions=16, n_embd=8, n_layer=1, n_head=2)
    CachedLanguageModel(transformers.GPT2LMHeadModel(config), last_only=True).export(path)
    file = read(path)
    assert file.manifest["prefixes"] == ["model.", "model.transformer."]
    assert file.manifest["ties"] == {"model.lm_head.weight": "model.transformer.wte.weight"}
    assert passed_over(file.manifest, "model.transformer.h.0.attn.bias")
    assert file.inputs["past.0.key"] == ["batch", 2, "past", 4]
    empty = dict.fromkeys(["past.0.key", "past.0.value"], torch.zeros(1, 2, 0, 4))
    logits, key, _ = file.run(input_ids=torch.tensor([[3]]), **empty)
    assert (logits.shape, key.shape) == ((1, 11), (1, 2, 1, 4))


@pytest.mark.parametrize(
    ("expression", "patterns"),
    [
        ("attn.bias", ["*attn.bias*"]),
        (r"^mtp\..*", ["mtp.*"]),
        (r"(^|\.)position_ids$", ["position_ids", "*.position_ids"]),
        (r"layers\.\d+\.head", ["*layers.*.head*"]),
        ("(a|b)", []),
    ],
)
def test_regular_expressions_become_wildcards(expression, patterns):
    assert wildcards(expression) == patterns
