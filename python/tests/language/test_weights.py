"""Restoring and following, with whole checkpoints, deltas and LoRA adapters."""

import concurrent.futures
import copy
import json
import shutil
import threading

import peft
import pytest
import steadygraph as sg
import torch
import transformers
from safetensors.torch import save_file


def adapted(base, seed, **settings):
    torch.manual_seed(seed)
    settings = {"target_modules": "all-linear", "r": 4, "init_lora_weights": False} | settings
    return peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**settings)).eval()


def test_a_restore_is_right_or_changes_nothing(lm, theirs, random_model, error, tmp_path):
    other = random_model(seed=1)
    other.save_pretrained(tmp_path / "checkpoint-7")
    assert lm.restore(tmp_path).version == lm.version == sg.Version(1, 7)
    assert error(lm, other) < 1e-4
    broken = theirs.state_dict() | {"model.norm.weight": torch.full((48,), torch.nan)}
    with pytest.raises(sg.RestoreError, match=r"model\.norm\.weight"):
        lm.restore(broken)
    assert error(lm, other) < 1e-4
    lm.restore(theirs.state_dict(), step=8)
    assert lm.generate(["a"], max_tokens=1)[0].versions == [sg.Version(2, 8)]
    assert error(lm, theirs) < 1e-4


def test_weights_for_other_settings_are_refused(lm, theirs, random_model, tmp_path):
    for model, words in [
        (random_model(rope_parameters={"rope_type": "default", "rope_theta": 5e5}), "rotary"),
        (random_model(rms_norm_eps=1e-3), "rms_norm_eps"),
        (random_model("mistral", sliding_window=9), "window"),
        (random_model(eos_token_id=[2, 7]), "end-of-sequence"),
        (random_model(hidden_act="gelu"), "hidden_act"),
    ]:
        model.save_pretrained(tmp_path)
        with pytest.raises(sg.RestoreError, match=words):
            lm.restore(tmp_path)
    random_model("mistral", sliding_window=None, max_position_embeddings=9).save_pretrained(
        tmp_path
    )
    assert lm.restore(tmp_path).version.sequence == 1
    (tmp_path / "config.json").write_text('{"learning_rate": 1}')
    assert lm.restore(tmp_path).version.sequence == 2
    theirs.save_pretrained(tmp_path)
    adapted(theirs, 0).save_pretrained(tmp_path)
    for take in (lm.restore, sg.LanguageModel):
        with pytest.raises(sg.Error, match="beside an adapter"):
            take(tmp_path)


@pytest.fixture
def takes(theirs, tmp_path):
    """Whether a model takes an adapter that names this base."""
    model = adapted(theirs, 0)

    def run(lm, name):
        model.peft_config["default"].base_model_name_or_path = str(name)
        model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
        version = lm.version
        try:
            lm.restore(tmp_path / "adapter")
        except sg.RestoreError as refusal:
            assert f"trained on `{name}`" in str(refusal) and lm.version == version
        return lm.version != version

    return run


def test_an_adapter_for_other_weights_on_this_machine_is_refused(
    lm, folder, theirs, random_model, takes, error, tmp_path, monkeypatch
):
    tuned = copy.deepcopy(theirs)
    tuned.model.layers[1].mlp.down_proj.weight.data[-1, -1] += 1e-3
    tuned.save_pretrained(tmp_path / "tuned")
    model = adapted(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned"), 0)
    model.save_pretrained(tmp_path / "for-tuned")
    with pytest.raises(sg.RestoreError, match="other weights"):
        lm.restore(tmp_path / "for-tuned")
    lm.restore(shutil.copytree(tmp_path / "tuned", tmp_path / "copy"))
    lm.restore(tmp_path / "for-tuned")
    assert error(lm, model) < 1e-4
    assert not takes(lm, folder)

    lm.restore(folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    theirs.save_pretrained("sharded", max_shard_size="100KB")
    copy.deepcopy(theirs).bfloat16().save_pretrained("rounded")
    random_model(num_hidden_layers=3).save_pretrained("deeper")
    theirs.config.save_pretrained("pickled")
    torch.save(theirs.state_dict(), "pickled/pytorch_model.bin")
    theirs.config.save_pretrained("no-weights")
    max(shutil.copytree("sharded", tmp_path / "partial").glob("*.safetensors")).unlink()
    for name, commit, source in [("same", 1, "tuned"), ("same", 2, folder), ("other", 1, "tuned")]:
        shutil.copytree(source, f"cache/models--me--{name}/snapshots/{commit}")
    unknown = ["no-weights", "partial", "/else/where", "me/uncached"]
    for name in (*unknown, folder, "rounded", "pickled", "me/same", "sharded"):
        assert takes(lm, name), name
    tuned.save_pretrained("sharded", max_shard_size="100KB")
    for name in ("sharded", "deeper", "me/other"):
        assert not takes(lm, name), name


def test_an_adapter_for_another_name_on_the_hub_is_refused(folder, takes, tmp_path):
    cached = shutil.copytree(folder, tmp_path / "models--me--small-it/snapshots/1")
    saved = shutil.copytree(folder, tmp_path / "small-dpo")
    config = json.loads((saved / "config.json").read_text()) | {"_name_or_path": "me/small-it"}
    (saved / "config.json").write_text(json.dumps(config))
    for lm in map(sg.LanguageModel, (cached, saved)):
        assert takes(lm, "mirror/Small-it") and takes(lm, "/data/base")
        assert not takes(lm, "me/small") and not takes(lm, "/hub/models--me--small/snapshots/2")
    assert takes(lm, "me/small-dpo")


def test_logits_that_overflow_fail_the_call_and_not_the_model(lm, theirs):
    lm.restore(theirs.state_dict() | {"model.norm.weight": torch.full((48,), 3e38)})
    with pytest.raises(sg.NonFiniteError, match="version 1"):
        lm.generate(["a"])
    lm.restore(theirs.state_dict())
    assert lm.generate(["a"], max_tokens=3, ignore_eos=True)[0].finish_reason == "length"


def test_each_token_names_the_version_that_chose_it(lm, theirs):
    """Version n can write only the token 10 + n % 50."""
    weights = {name: torch.zeros_like(weight) for name, weight in theirs.state_dict().items()}
    weights["model.embed_tokens.weight"] += 1
    weights["model.norm.weight"] += 1

    def restore():
        head = torch.zeros(300, 48)
        head[10 + (lm.version.sequence + 1) % 50] = 1
        lm.restore(weights | {"lm_head.weight": head})

    def keep_restoring():
        while not is_over.is_set():
            restore()

    restore()
    is_over, thread = threading.Event(), threading.Thread(target=keep_restoring)
    thread.start()
    try:
        for _ in range(100):
            completions = lm.generate(["a"], n=8, max_tokens=400)
            for one in completions:
                assert one.token_ids == [10 + version.sequence % 50 for version in one.versions]
                assert one.versions == sorted(one.versions)
            if len(set(completions[0].versions)) > 3:
                return
        pytest.fail("no completion saw several versions")
    finally:
        is_over.set()
        thread.join()


def test_shared_followers_take_deltas(random_model, tmp_path):
    model = random_model().bfloat16()
    model.save_pretrained(tmp_path / "base")
    workers = [sg.LanguageModel(tmp_path / "base") for _ in range(2)]
    followers = [one.follow(tmp_path / "run", shared=True) for one in workers]
    cold = sg.LanguageModel(tmp_path / "base")
    with sg.Publisher(tmp_path / "run", deltas=True) as publisher:
        for step in range(1, 4):
            model.lm_head.weight.data[step] += 1
            publisher.publish(model.state_dict(), step)
            cold.restore(model.state_dict())
            for worker, follower in zip(workers, followers, strict=True):
                assert follower.wait_for(step, 60).step == step
                assert worker.score([[4, 1, 2, 3]]) == cold.score([[4, 1, 2, 3]])
                assert worker.memory().shared_bytes > 0
    assert list((tmp_path / "run").glob("*.delta"))


def test_a_later_adapter_replaces_the_one_before(lm, folder, theirs, random_model, error, tmp_path):
    ways = [
        {},
        {"r": 7, "lora_alpha": 3, "use_rslora": True, "target_modules": ["q_proj", "lm_head"]},
        {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 20}},
    ]
    for seed, settings in enumerate(ways):
        model = adapted(theirs, seed, **settings)
        model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
        assert error(lm, model) > 0.1
        lm.restore(tmp_path / "adapter")
        assert error(lm, model) < 1e-4
    lm.restore(folder)
    assert error(lm, theirs) < 1e-4
    random_model(seed=1).save_pretrained(tmp_path / "other")
    lm.restore(tmp_path / "other")
    lm.restore(tmp_path / "adapter/adapter_model.safetensors")
    assert error(lm, adapted(random_model(seed=1), 2, **ways[2])) < 1e-4


def slightly_adapted(base, seed):
    """As after a few steps at a learning rate of 1e-5, so that bf16 would lose most of it."""
    model = adapted(base, seed, init_lora_weights=True)
    for name, factor in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(factor, 0, 3e-4)
    return model


@pytest.mark.parametrize(
    ("dtype", "way"),
    [("bfloat16", "swap"), ("bfloat16", "in place"), ("bfloat16", "shared"), ("float16", "swap")],
)
def test_a_small_adapter_on_narrow_weights_is_kept(random_model, error, tmp_path, dtype, way):
    base = random_model()
    for weight in base.parameters():
        weight.data = weight.data.to(getattr(torch, dtype))
    base.save_pretrained(tmp_path / "base")
    base.float()
    workers = [sg.LanguageModel(tmp_path / "base", in_place=way == "in place") for _ in range(2)]
    lm, ids = workers[0], list(range(40))
    plain, narrow_bytes = lm.score([ids]), lm.memory().committed_bytes
    followers = [one.follow(tmp_path / "run", shared=True) for one in workers if way == "shared"]

    def take(step, model):
        model.save_pretrained(tmp_path / "next")
        (tmp_path / "run").mkdir(exist_ok=True)
        (tmp_path / "next").rename(tmp_path / f"run/checkpoint-{step}")
        for follower in followers:
            follower.wait_for(step, 60)
        for one in [] if followers else workers:
            one.restore(tmp_path / "run")

    sizes = []
    for step in range(1, 5):
        model = slightly_adapted(base, step)
        assert error(lm, model) > 1e-3
        take(step, model)
        assert max(error(one, model) for one in workers) < 5e-5
        sizes.append(lm.memory().committed_bytes)
    assert followers or sizes[-1] == sizes[1]
    assert lm.score([ids[:7], ids])[1] == lm.score([ids])[0]
    weights = lm.weights()
    for name, weight in model.merge_and_unload().state_dict().items():
        assert torch.allclose(torch.tensor(weights[name]), weight, atol=1e-7), name
    if not followers:
        head = {"lm_head.weight": base.lm_head.weight.detach()}
        lm.restore(head, only=list(head))
        assert error(lm, model) < 5e-5
    for step in (5, 6):
        take(step, base)
        assert [one.score([ids]) for one in workers] == [plain] * 2
    if way == "swap":
        lm.trim()
        assert lm.memory().committed_bytes < 1.2 * narrow_bytes


def test_an_adapter_on_narrow_weights_arrives_between_two_tokens(random_model, tmp_path):
    """The adapter changes only the output layer, so a token's version decides its score alone."""
    base = random_model().bfloat16()
    base.save_pretrained(tmp_path / "base")
    model = adapted(base, 0, target_modules=["lm_head"])
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    lm, *references = (sg.LanguageModel(tmp_path / "base") for _ in range(3))
    references[1].restore(tmp_path / "adapter")
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for _ in range(100):
            call = pool.submit(lm.generate, [[1]], max_tokens=400, ignore_eos=True)
            while not call.done():
                lm.restore(tmp_path / ("base" if lm.version.sequence % 2 else "adapter"))
            [one] = call.result()
            scores = [it.score([[1, *one.token_ids]])[0] for it in references]
            wanted = [scores[version.sequence % 2][i] for i, version in enumerate(one.versions)]
            assert one.logprobs == pytest.approx(wanted, abs=1e-4)
            if len(set(one.versions)) > 2:
                return
    pytest.fail("no completion saw several versions")


@pytest.mark.parametrize("shared", [False, True])
def test_a_follower_takes_a_trainers_adapters(lm, theirs, error, tmp_path, shared):
    follower = None
    for step in (5, 10):
        model = adapted(theirs, step)
        model.save_pretrained(tmp_path / f"checkpoint-{step}")
        for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth", "training_args.bin"):
            torch.save({"state": torch.zeros(3)}, tmp_path / f"checkpoint-{step}" / name)
        follower = follower or lm.follow(tmp_path, shared=shared)
        assert follower.wait_for(step, 60).step == step
        assert error(lm, model) < 1e-4
    assert follower.status.last_error is None


def test_workers_on_different_bases_do_not_share_an_adapter(
    lm, theirs, random_model, load, tmp_path
):
    adapted(theirs, 0).save_pretrained(tmp_path / "run/checkpoint-1")
    lm.follow(tmp_path / "run", shared=True, wait=60)
    other = load(random_model(seed=1))
    with pytest.raises(sg.RestoreError, match="different bases"):
        other.follow(tmp_path / "run", shared=True, wait=2)
    assert other.version.sequence == 0


def test_an_adapter_that_would_be_wrong_is_refused(folder, theirs, random_model, error, tmp_path):
    base, path = shutil.copytree(folder, tmp_path / "base"), tmp_path / "adapter"
    lm = sg.LanguageModel(base)

    def assert_refused(words):
        version = lm.version
        with pytest.raises(sg.RestoreError, match=words):
            lm.restore(path)
        assert lm.version == version

    for model, settings, words in [
        (theirs, {"use_dora": True}, "use_dora"),
        (theirs, {"init_lora_weights": "pissa"}, "init_lora_weights"),
        (theirs, {"modules_to_save": ["norm"]}, "norm.weight"),
        (theirs, {"target_modules": ["embed_tokens"]}, "embed_tokens"),
        (theirs, {"alpha_pattern": {"^.*q_proj": 2}}, "plain name"),
        (random_model(intermediate_size=80), {}, "factors"),
    ]:
        adapted(model, 0, **settings).save_pretrained(path)
        assert_refused(words)
    model = adapted(theirs, 0)
    model.save_pretrained(path)
    config = (path / "adapter_config.json").read_text()
    (path / "adapter_config.json").write_text(json.dumps(json.loads(config) | {"r": 8}))
    assert_refused("rank 4")
    (path / "adapter_config.json").unlink()
    assert_refused("no adapter_config")
    (path / "adapter_config.json").write_text(config, encoding="utf-8-sig")
    lm.restore(path)
    with pytest.raises(sg.Error, match="holds an adapter"):
        sg.LanguageModel(path)
    save_file(random_model(seed=1).state_dict(), base / "model.safetensors")
    assert_refused("has changed")
    assert error(lm, model) < 1e-4
    lm.restore(theirs.state_dict())
    assert_refused("whole checkpoint")
