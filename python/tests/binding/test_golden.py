import pickle

import numpy as np
import pytest
import steadygraph as sg
from safetensors.numpy import load_file


def test_each_release_s_pickle_gives_what_pytorch_gave(root):
    releases = sorted((root / "tests/golden").iterdir())
    assert releases
    for release in releases:
        model = pickle.loads((release / "model.pickle").read_bytes())
        outputs = model.run(load_file(release / "input.safetensors"))
        wanted = load_file(release / "output.safetensors")["logits"]
        np.testing.assert_allclose(outputs["logits"], wanted, atol=1e-5)
        assert (outputs.version.sequence, outputs.version.step) == (1, 7)


def test_a_later_pickle_is_refused_by_name(model):
    unpickle, (version, _) = model.__reduce__()
    with pytest.raises(sg.ModelError, match=f"version {version + 1} of the pickled model format"):
        unpickle(version + 1, {"anything": "else"})
