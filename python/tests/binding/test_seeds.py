"""Random draws differ between processes, unless a seed was given."""

import numpy as np
import pytest
import steadygraph as sg

NOISY = """(float[n] x) => (float[n] y) <float[1] w = {1}>
    { noise = RandomNormalLike(x) scaled = Mul(noise, w) y = Add(x, scaled) }"""
ZEROS = np.zeros(4, np.float32)


@pytest.mark.parametrize(("seed", "distinct"), [(None, 3), (7, 1)])
@pytest.mark.parametrize(
    ("method", "sampler"),
    [
        ("fork", "model"),
        ("fork", "model.session()"),
        ("fork", "model.snapshot()"),
        ("fork", "sg.Trainer(model)"),
        ("spawn", "model"),
    ],
)
def test_children_draw_alike_only_from_a_seed(parsed, script, method, sampler, seed, distinct):
    parsed(NOISY)
    lines = script(f"""
        import multiprocessing

        def work(sampler):
            print(sampler.run(np.zeros(4))["y"].tolist())

        if __name__ == "__main__":
            model = sg.load("parsed.onnx", seed={seed})
            sampler = {sampler}
            sampler.run(np.zeros(4))
            for _ in range(3):
                child = multiprocessing.get_context({method!r}).Process(target=work, args=[sampler])
                child.start()
                child.join()
    """).splitlines()
    assert (len(lines), len(set(lines))) == (3, distinct)


@pytest.mark.parametrize("sampler", [lambda model: model, sg.Trainer])
def test_loads_draw_alike_only_from_one_seed(parsed, sampler):
    draws = [tuple(sampler(parsed(NOISY, seed=s)).run(ZEROS)["y"]) for s in (0, 0, 1, None, None)]
    assert draws[0] == draws[1]
    assert len(set(draws)) == 4


def test_an_unseeded_trainer_resumes_its_draws(parsed, tmp_path):
    first, second = sg.Trainer(parsed(NOISY)), sg.Trainer(parsed(NOISY))
    first.step(ZEROS, ZEROS)
    first.save(tmp_path / "saved.safetensors")
    second.resume(tmp_path / "saved.safetensors")
    assert first.step(ZEROS, ZEROS) == second.step(ZEROS, ZEROS)


@pytest.mark.parametrize(("seed", "error"), [(-1, sg.ArgumentError), (0.5, TypeError)])
def test_a_seed_is_a_whole_number(policy, seed, error):
    with pytest.raises(error):
        sg.load(policy, seed=seed)
