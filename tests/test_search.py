import importlib.util

import numpy as np
import pytest
import torch
from helpers import distances, python

from fedrobust.bank.search import Search
from fedrobust.models.memory_bank import MemoryBank


@pytest.fixture(params=["faiss-cpu", "torch-cpu", "faiss-gpu", "torch-cuda"])
def search(request):
    if request.param == "torch-cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    if request.param.startswith("faiss"):
        faiss = pytest.importorskip("faiss")
        if request.param == "faiss-gpu" and not faiss.get_num_gpus():
            pytest.skip("faiss has no GPU")
    return Search(request.param)


@pytest.mark.parametrize(("queries", "rows", "k"), [(1, 1, 1), (3, 300, 1), (700, 300, 3), (9, 2, 5)])
def test_every_backend_gives_brute_force_scores(search, queries, rows, k):
    rng = np.random.default_rng(0)
    bank, patches = (5 + rng.standard_normal((n, 48)).astype(np.float32) for n in (rows, queries))
    score = MemoryBank.of(bank, neighbors=k).scorer(search)
    np.testing.assert_allclose(score(patches), np.sort(distances(patches, bank), 1)[:, :k].mean(1), rtol=1e-5)
    assert not MemoryBank.of(bank).scorer(search)(bank).any()


def test_no_backend_takes_a_nan_or_an_empty_bank(search):
    for rows in (np.array([[np.nan, 0]]), np.empty((0, 2))):
        with pytest.raises(ValueError, match="finite"):
            search.index(rows)


def test_torch_stands_in_for_a_faiss_that_is_absent_or_has_no_gpu(monkeypatch):
    faiss = pytest.importorskip("faiss")
    for gpus, expected in ((0, "torch-cuda"), (1, "faiss-gpu")):
        monkeypatch.setattr(faiss, "get_num_gpus", lambda gpus=gpus: gpus)
        assert Search.best("cuda").backend == expected
    assert (Search.best("cpu").backend, Search.best("cpu", use_faiss=False).backend) == ("faiss-cpu", "torch-cpu")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "faiss")
    assert Search.best("cpu").backend == "torch-cpu"


def test_faiss_multiplies_with_the_kernels_that_numpy_chose():
    code = """
import os, threadpoolctl
from fedrobust.bank.search import Search
Search.best()
print(len({each["architecture"] for each in threadpoolctl.threadpool_info() if "architecture" in each}))
print("OPENBLAS_CORETYPE" in os.environ)"""
    assert python("-c", code).stdout.split() == ["1", "False"]
