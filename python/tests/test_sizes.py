"""A file is right at every size that it runs at."""

import numpy as np
import pytest
import steadygraph as sg
import torch
import transformers
from steadygraph.language import CachedLanguageModel

BRANCHES = {
    "large": (lambda x: x.shape[0] >= 32, [1, 3, 31], [32, 64]),
    "huge": (lambda x: x.shape[0] > 5000, [1, 5000], [5001]),
    "small": (lambda x: x.shape[0] < 3, [1, 2], [3, 9]),
    "single": (lambda x: x.shape[0] == 1, [2, 9], [1]),
    "odd": (lambda x: x.shape[0] % 2 == 1, [4, 10], [1, 7]),
    "all elements": (lambda x: x.numel() > 20, [1, 6], [7]),
}


@pytest.mark.filterwarnings("ignore:.*proven only")
@pytest.mark.parametrize("branch", BRANCHES)
def test_a_branch_on_a_size_is_checked_in_runs(export, net, branch):
    is_taken, traced, others = BRANCHES[branch]
    module = net(lambda self, x: self.fc(x + 1 if is_taken(x) else x))
    model = sg.load(export(module).path)
    for x in (torch.randn(batch, 3) for batch in traced):
        np.testing.assert_allclose(model.run(x)["output"], module(x).detach(), atol=1e-5)
    for batch in others:
        with pytest.raises(sg.InputError, match=f"another path.*batch = {batch}"):
            model.run(torch.randn(batch, 3))
        with pytest.raises(sg.InputError, match="another path"):
            sg.Trainer(model).step(torch.randn(batch, 3), torch.randn(batch, 3))


def test_a_branch_that_agrees_on_the_example_is_checked_too(export, net):
    file = export(net(lambda self, x: self.fc(x.clamp(-99, 99) if x.shape[0] > 8 else x)))
    assert file.manifest["assumes"] == ["batch <= 8"]


def test_a_branch_for_a_single_sample_is_tried_on_large_values(export, net):
    module = net(lambda self, x: self.fc(x if x.shape[0] > 1 else x.clamp(-9, 9)))
    assert export(module).manifest["assumes"] == ["2 <= batch"]
    with pytest.raises(sg.ExportError, match="as in the example"):
        export(module, torch.zeros(1, 3))


@pytest.mark.parametrize("crop", [slice(-512, None), slice(512), slice(-16, None)])
def test_a_context_may_be_cropped(export, net, crop):
    module = net(lambda self, x: self.fc(x[:, crop]).mean(1))
    file = export(module, torch.randn(2, 4, 3), dynamic_axes={"x": {0: "batch", 1: "time"}})
    x = torch.randn(1, 700, 3)
    np.testing.assert_allclose(sg.load(file.path).run(x)["output"], module(x).detach(), atol=1e-5)


def test_a_branch_between_two_axes_is_checked(export, net):
    module = net(lambda self, x, y: x.sum(0) * (1 + (x.shape[0] > y.shape[0] and 1)) + y.sum(0))
    axes = {"x": {0: "rows"}, "y": {0: "others"}}
    file = export(module, (torch.randn(2, 3), torch.randn(6, 3)), dynamic_axes=axes)
    with pytest.raises(sg.InputError, match="rows <= others"):
        sg.load(file.path).run({"x": np.ones((5, 3)), "y": np.ones((4, 3))})


def test_what_only_chose_between_kernels_is_not_checked(export):
    layers = torch.nn.Conv2d(2, 3, 3), torch.nn.BatchNorm2d(3), torch.nn.Flatten()
    assert "assumes" not in export(torch.nn.Sequential(*layers), torch.randn(2, 2, 5, 5)).manifest


@pytest.mark.parametrize("family", ["Llama", "Qwen2", "Mistral", "GPT2", "GPTNeoX"])
def test_a_language_model_takes_a_first_token_alone(path, family):
    small = {"hidden_size": 16, "num_attention_heads": 4, "num_hidden_layers": 1, "vocab_size": 9}
    small |= {"num_key_value_heads": 2, "sliding_window": None} if "GPT" not in family else {}
    config = getattr(transformers, f"{family}Config")(intermediate_size=8, **small)
    module = CachedLanguageModel(transformers.AutoModelForCausalLM.from_config(config).eval())
    module.export(path)
    model = sg.load(path)
    for sizes in [(1, 1, 0), (1, 1, 1), (3, 1, 5), (1, 300, 0)]:
        inputs = module.example(*sizes)
        wanted = module(*inputs.values())[0].detach()
        np.testing.assert_allclose(model.run(inputs)["logits"], wanted, atol=1e-5)


class Padded(CachedLanguageModel):
    def forward(self, ids, mask, *past):
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        logits = self.model(ids, attention_mask=mask, past_key_values=cache, use_cache=True).logits
        return logits, *(tensor for one in cache.layers for tensor in (one.keys, one.values))


def test_a_mask_can_be_as_long_as_the_past_and_the_sequence(path):
    small = {"hidden_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=9, intermediate_size=8, num_hidden_layers=1, **small
    )
    module = Padded(transformers.LlamaForCausalLM(config).eval())
    ids, *past = module.example().values()
    names = ["input_ids", "mask", "past.0.key", "past.0.value"]
    axes = module.dynamic_axes | {"mask": {0: "batch", 1: "past + seq"}}
    example = ids, torch.ones(2, 7, dtype=torch.long), *past
    sg.export(module, example, path, names, module.output_names, dynamic_axes=axes)

    state = dict(zip(names[2:], module.output_names[1:], strict=True))
    session = sg.load(path, state=state, capacity={"past": 16}).session()
    ids, mask = torch.randint(9, (3, 6)), (torch.arange(6) >= torch.arange(3)[:, None]).long()
    steps = [
        session.run({"input_ids": ids[:, start:end], "mask": mask[:, :end]})["logits"]
        for start, end in [(0, 4), (4, 5), (5, 6)]
    ]
    wanted = module.model(ids, attention_mask=mask).logits.detach()
    np.testing.assert_allclose(np.concatenate(steps, 1), wanted, atol=1e-5)
    with pytest.raises(sg.InputError, match=r"past \+ seq"):
        session.run({"input_ids": ids[:, :1], "mask": mask})


@pytest.mark.parametrize(
    ("length", "words"), [("batch + other", "'other' alone"), ("batch + 2", "is 3 on axis 1")]
)
def test_a_sum_that_the_example_contradicts_is_refused(export, net, length, words):
    with pytest.raises(sg.ExportError, match=words):
        export(net(lambda self, x: x * 2), dynamic_axes={"x": {0: "batch", 1: length}})
