"""Tensors far larger than the reader's window, in every layout, as PyTorch and NumPy save them."""

import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

BINARY = Path(__file__).parents[2] / "target/debug/steadygraph"


def assert_converts_to(path, wanted, *flags):
    out = path.with_name("out")
    subprocess.run([BINARY, "convert", path, out, *flags], check=True, capture_output=True)
    torch.testing.assert_close(safetensors.torch.load_file(out), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_large_views_of_shared_storage(tmp_path, protocol):
    flat = torch.randn(1_000_000)
    tensors = {
        "front": flat[:400_000].view(500, 800),
        "back": flat[400_000:],
        "permuted": flat.view(10, 100, 25, 40).permute(2, 0, 3, 1),
        "sparse_rows": flat.view(1000, 1000)[3::7, 10:900],
        "expanded": flat[:500].expand(600, 500),
        "channels_last": torch.randn(64, 32, 9, 9).half().to(memory_format=torch.channels_last),
    }
    saved = {**tensors, "buffer": np.random.rand(300_000), "raw": b"\0" * 70_000}
    torch.save(saved, tmp_path / "in", pickle_protocol=protocol)
    assert_converts_to(tmp_path / "in", {**tensors, "buffer": torch.from_numpy(saved["buffer"])})


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_large_pickled_arrays(tmp_path, protocol):
    values = torch.randn(300, 101)
    arrays = {"c": values.numpy(), "f": [np.asfortranarray(values.numpy())]}
    (tmp_path / "in").write_bytes(pickle.dumps(arrays, protocol))
    assert_converts_to(tmp_path / "in", {"c": values, "f.0": values})


def test_a_whole_module_in_the_old_format(tmp_path):
    module = torch.nn.Sequential(torch.nn.Linear(300, 200), torch.nn.BatchNorm1d(200))
    torch.save(module, tmp_path / "in", _use_new_zipfile_serialization=False)
    assert_converts_to(tmp_path / "in", dict(module.state_dict()))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_large_arrays(tmp_path, save):
    values = torch.randn(700, 301, dtype=torch.float64)
    array = values.numpy()
    save(tmp_path / "in.npz", c=array, f=np.asfortranarray(array), big=array.astype(">f8"))
    assert_converts_to(tmp_path / "in.npz", dict.fromkeys(["c", "f", "big"], values))
    wanted = {"f": values.T, "big": values}
    assert_converts_to(tmp_path / "in.npz", wanted, "--ignore", "c", "--transpose", "f")
