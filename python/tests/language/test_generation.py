"""Sampling, stopping, and calls that are refused, interrupted or concurrent."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.stats
import steadygraph as sg
import torch
import transformers

PROMPT = [5, 80, 41]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 7},
        {"top_p": 0.5},
        {"temperature": 2, "top_k": 90, "top_p": 0.8},
    ],
)
def test_draws_follow_the_exact_distribution(random_model, load, logprobs, settings):
    model = random_model(vocab_size=2500, num_hidden_layers=1)
    exact = logprobs(model, PROMPT, settings.get("temperature", 1))[-1:]
    kept = transformers.TopKLogitsWarper(settings.get("top_k", 2500))(None, exact)
    kept = (
        transformers.TopPLogitsWarper(settings.get("top_p", 1.0))(None, kept).softmax(-1)[0].numpy()
    )
    drawn = load(model).generate([PROMPT] * 4, n=2500, max_tokens=1, seed=range(4), **settings)
    ids = [one.token_ids[0] for one in drawn]
    assert np.allclose([one.logprobs[0] for one in drawn], exact[0, ids], atol=1e-4)
    counts = np.bincount(ids, minlength=2500)
    assert counts[kept == 0].sum() == 0

    def fits(probabilities):
        # Rare tokens are pooled, by rank, until each pool expects enough draws.
        order = np.argsort(kept)[(kept == 0).sum() :]
        pools = np.unique(np.cumsum(kept[order]) * len(ids) // 50, return_inverse=True)[1]
        found, wanted = (np.bincount(pools, each[order]) for each in (counts, probabilities))
        return scipy.stats.chisquare(found, wanted / wanted.sum() * len(ids)).pvalue > 1e-3

    assert fits(kept)
    assert not fits(kept**1.25)


def test_later_tokens_and_alternatives_are_transformers(lm, theirs, logprobs):
    for temperature in (0, 0.7):
        (one,) = lm.generate([PROMPT], 1, 40, temperature, ignore_eos=True, seed=0, top_logprobs=5)
        wanted = logprobs(theirs, PROMPT + one.token_ids, temperature or 1)[len(PROMPT) - 1 : -1]
        assert np.allclose(one.logprobs, wanted[range(40), one.token_ids], atol=1e-4)
        assert (one.token_ids == wanted.argmax(-1).tolist()) == (temperature == 0)
        found = np.array(one.top_logprobs)
        assert found[..., 0].tolist() == wanted.topk(5).indices.tolist()
        assert np.allclose(found[..., 1], wanted.topk(5).values, atol=1e-4)
        assert lm.score([PROMPT + one.token_ids], temperature)[0][-40:] == one.logprobs


def test_seeds(lm):
    def ids(prompts, **settings):
        return [one.token_ids for one in lm.generate(prompts, ignore_eos=True, **settings)]

    first, second = ids(["a"], n=2, seed=1)
    assert first != second
    assert ids(["bc", "a"], seed=1)[1] == first == ids(["a", "a"], seed=np.array([7, 1]))[1]
    assert ids(["a"], seed=2) != [first]
    assert len({tuple(one) for one in ids(["a", "a"]) + ids(["a"])}) == 3


def test_text_is_what_the_tokens_decode_to(lm, tokenizer):
    completions = lm.generate([PROMPT], n=40, max_tokens=60, seed=0)
    assert {one.finish_reason for one in completions} == {"stop", "length"}
    for one in completions:
        assert one.text == tokenizer.decode(one.token_ids, skip_special_tokens=True)
        assert (one.token_ids[-1] == 2) == (one.finish_reason == "stop")
        assert 2 not in one.token_ids[:-1]
        assert one.versions == [sg.Version(0)] * len(one.logprobs)


def test_a_stop_ends_a_completion_at_the_token_that_completes_it(lm, tokenizer):
    settings = {"max_tokens": 200, "ignore_eos": True, "seed": 3}
    (whole,) = lm.generate(["Hi"], **settings)
    stops = [whole.text[at : at + 3] for at in range(len(whole.text) - 3)]
    stops = [stop for stop in stops if "\ufffd" not in stop]
    assert len(stops) > 5
    for stop in stops:
        (one,) = lm.generate(["Hi"], stop=["never there", stop], **settings)
        assert (one.text, one.finish_reason) == (whole.text.partition(stop)[0], "stop")
        assert one.token_ids == whole.token_ids[: len(one.token_ids)]
        assert stop in lm.decode(one.token_ids)
        assert stop not in lm.decode(one.token_ids[:-1])
    (one,) = lm.generate(["Hi"], stop=[whole.token_ids[9]], **settings)
    assert one.token_ids == whole.token_ids[: whole.token_ids.index(whole.token_ids[9]) + 1]
    assert one.text == lm.decode(one.token_ids[:-1])
    # The end of the text may look like the start of a stop, and is still given.
    assert lm.generate(["Hi"], stop=whole.text[-2:] + "…", **settings) == [whole]
    specials = lm.generate(["Hi"], n=20, stop="<s>", **settings)
    assert {one.token_ids[-1] for one in specials if one.finish_reason == "stop"} == {1}


def test_prompts_in_every_form(lm):
    chat = [{"role": "user", "content": "Hi"}]
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    wanted = lm.generate([PROMPT, "Hi", chat], seed=0)
    assert lm.generate((np.array(PROMPT), "Hi", parts), seed=0) == wanted
    assert lm.generate(torch.tensor([PROMPT]), seed=0) == wanted[:1]
    assert [lm.generate(one, seed=0)[0] for one in (PROMPT, "Hi", chat)] == wanted
    assert lm.generate([]) == lm.score([]) == []
    assert lm.score([[7], np.array([7, 8])])[0] == []


@pytest.mark.parametrize(
    ("prompt", "settings", "words"),
    [
        ([], {}, "no tokens"),
        ("", {}, "no tokens"),
        ([300], {}, "vocabulary"),
        ([-1], {}, "vocabulary"),
        ([1.5], {}, "token ids"),
        (b"bytes", {}, "token ids"),
        ("\ud800", {}, "valid text"),
        ("a" * 10**7, {}, "context"),
        ([3] * 500, {}, "context of 512"),
        ([{"content": "Hi"}], {}, "role"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, "not text"),
        ("a", {"max_tokens": 2**64 - 1}, "context"),
        ("a", {"max_tokens": 0}, "max_tokens"),
        ("a", {"n": 10**9}, "n must"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_p": 0}, "top_p"),
        ("a", {"top_k": -2}, "top_k"),
        ("a", {"top_logprobs": 21}, "top_logprobs"),
        ("a", {"stop": [""]}, "stop"),
        ("a", {"seed": [1, 2, 3]}, "3 seeds"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_bad_input_is_refused(lm, prompt, settings, words):
    with pytest.raises(sg.Error, match=words):
        lm.generate(["fine", prompt], **settings)


def test_threads_get_what_they_would_get_alone(lm):
    def work(seed):
        return lm.generate([[3 + seed] * (1 + 9 * seed)], n=2, max_tokens=30, seed=seed)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(16))) == list(map(work, range(16)))


def test_ctrl_c_frees_the_cache_and_a_forked_child_generates(program):
    program("""
        import os, signal, threading, time
        # A shell's background job starts with this signal ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        lm = sg.LanguageModel(FOLDER)
        idle, wanted = lm.memory().committed_bytes, lm.generate(["a"], seed=0)

        def meanwhile():
            while lm.memory().committed_bytes == idle:
                time.sleep(0.001)
            if (child := os.fork()) == 0:
                os._exit(lm.generate(["a"], seed=0) != wanted)
            statuses.append(os.waitpid(child, 0)[1])
            os.kill(os.getpid(), signal.SIGINT)

        statuses = []
        threading.Thread(target=meanwhile).start()
        try:
            lm.generate(["a"] * 50, n=4000, max_tokens=500, ignore_eos=True)
        except KeyboardInterrupt:
            assert lm.memory().committed_bytes == idle
        assert statuses == [0] and lm.generate(["a"], seed=0) == wanted
        assert "torch" not in sys.modules
    """)


def test_a_tight_budget_slows_a_call_and_changes_nothing(program):
    program("""
        lm = sg.LanguageModel(FOLDER)
        call = lambda: lm.generate([[5] * 90, "b"], n=20, max_tokens=60, ignore_eos=True, seed=0)
        wanted, idle = call(), lm.memory().committed_bytes
        for room in (900_000, 250_000):
            sg.memory.set_limit(idle + room)
            assert call() == wanted
        for room in (60_000, 100_000):
            sg.memory.set_limit(idle + room)
            try:
                sys.exit(f"it fitted: {call()[0]}")
            except MemoryError:
                assert lm.memory().committed_bytes == idle
    """)
