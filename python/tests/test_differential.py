"""Random modules give PyTorch's outputs and gradients after an export and a restore."""

import pytest
import torch
from differential import Case, check


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(60))
def test_a_random_module(seed, tmp_path, request):
    request.addfinalizer(lambda: torch.backends.mha.set_fastpath_enabled(True))
    case = Case(seed)
    print(case.shape, case.module)
    check(case, tmp_path)
