"""State that is declared by a pattern."""

import pickle

import numpy as np
import pytest
import steadygraph as sg

ADDERS = """(float[1] x, float[1] past_b, float[1] past_a)
    => (float[1] y, float[1] present_a, float[1] present_b) <float[1] w = {10}>
    { present_a = Add(past_a, x) present_b = Add(past_b, w) y = Sub(present_b, present_a) }"""


def test_a_pattern_declares_state_also_in_a_pickled_copy(parsed):
    original = parsed(ADDERS, state={"past_*": "present_*"})
    for model in (original, pickle.loads(pickle.dumps(original))):
        assert [info.name for info in model.state] == ["past_b", "past_a"]
        session = model.session()
        assert [session.run(np.ones(1))["y"].item() for _ in range(2)] == [9, 18]


def test_a_pattern_that_does_not_fit_is_refused_with_the_names_that_exist(parsed):
    with pytest.raises(sg.ArgumentError, match=r"`cache_\*`.*`x`, `past_b`, `past_a`"):
        parsed(ADDERS, state={"cache_*": "present_*"})
    with pytest.raises(sg.ArgumentError, match=r"`next_b`.*`y`, `present_a`, `present_b`"):
        parsed(ADDERS, state={"past_*": "next_*"})
