"""Checkpoints that other libraries write, against files that may have lost some of the weights."""

import numpy as np
import onnx
import pytest
import steadygraph as sg
import torch
import transformers
from onnx import helper, numpy_helper

SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
RENAMED = {
    "ViT": lambda: (
        transformers.ViTForImageClassification(
            transformers.ViTConfig(image_size=8, patch_size=4, **SMALL)
        ),
        torch.randn(2, 3, 8, 8),
    ),
    "GPT-NeoX": lambda: (
        transformers.GPTNeoXForCausalLM(
            transformers.GPTNeoXConfig(vocab_size=9, use_cache=False, **SMALL)
        ),
        torch.randint(9, (2, 5)),
    ),
}


@pytest.mark.parametrize("family", RENAMED)
def test_what_save_pretrained_writes_restores_with_no_rules(export, net, tmp_path, family):
    (untrained, x), (trained, _) = RENAMED[family](), RENAMED[family]()
    module = net(lambda self, x: self.model(x).logits, model=untrained, fc=None)
    model, wanted = sg.load(export(module, x).path), trained.eval()(x).logits.detach()
    for original in (True, False):
        trained.save_pretrained(tmp_path / str(original), save_original_format=original)
        model.restore(untrained.state_dict())
        model.restore(tmp_path / str(original))
        np.testing.assert_allclose(model.run(x)["output"], wanted, atol=1e-5)
    assert sg.Trainer(model).step(x, wanted) >= 0


KERNEL, BIAS = "net/dense/Cast/ReadVariableOp:0", "net/dense/BiasAdd/ReadVariableOp:0"
RULES = {"rename": {"dense/kernel": KERNEL, "dense/bias": BIAS}}


def dense(path, steps, producer="tf2onnx"):
    """Each step is an op and the name of its weight, as tf2onnx 1.17 names those of Keras 3."""
    names = ["x", *(f"{index}:0" for index in range(1, len(steps))), "y"]
    nodes = [
        helper.make_node(op, [names[at], weight], [names[at + 1]])
        for at, (op, weight) in enumerate(steps)
    ]
    weights = [numpy_helper.from_array(np.ones((1, 1), "f"), weight) for _, weight in steps]
    ends = ([helper.make_tensor_value_info(name, 1, [1, 1])] for name in "xy")
    graph = helper.make_graph(nodes, "g", *ends, weights)
    onnx.save(helper.make_model(graph, producer_name=producer), path)
    return sg.load(path)


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ([], "no bias after"),
        ([("Add", BIAS), ("Mul", "net/batch_normalization/batchnorm/mul:0")], "folded"),
        ([("Add", "const_fold_opt__418")], "folded"),
    ],
)
def test_a_file_that_tf2onnx_took_weights_from_is_not_restorable(path, more, words):
    assert words in dense(path, [("MatMul", KERNEL), *more]).why_not_restorable


def test_no_error_suggests_ignoring_a_weight_that_may_be_lost(path):
    def refusal(model, *extra):
        keys = ["dense/kernel", *extra]
        with pytest.raises(sg.RestoreError) as caught:
            model.restore(dict.fromkeys(keys, np.ones((1, 1), "f")), **RULES)
        return str(caught.value)

    whole = dense(path, [("MatMul", KERNEL), ("Add", BIAS)])
    whole.restore(dict.fromkeys(RULES["rename"], np.full((1, 1), 2, "f")), **RULES)
    assert whole.run([[3.0]])["y"] == 8
    assert "ignore" not in refusal(whole, "dense/bias", "layer_normalization/gamma")
    unbiased = dense(path, [("MatMul", KERNEL)], producer="another")
    assert "ignore" not in refusal(unbiased, "dense/bias")
    assert "`ignore`" in refusal(unbiased, "critic/bias")
