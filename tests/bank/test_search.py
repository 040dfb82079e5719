import importlib.util
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import distances, python

from fedrobust.bank import search as search_module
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


def test_faiss_multiplies_with_the_kernels_that_numpy_chose(monkeypatch):
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)
    code = """
import os, threadpoolctl
from fedrobust.bank.search import Search
Search.best()
print(len({each["architecture"] for each in threadpoolctl.threadpool_info() if "architecture" in each}))
print("OPENBLAS_CORETYPE" in os.environ)"""
    assert python("-c", code).stdout.split() == ["1", "False"]


def test_one_thread_at_a_time_uses_faisss_gpu_resources_and_they_reserve_little(monkeypatch):
    """A stand-in for faiss's GPU classes, which notes who is inside them."""
    inside, most_inside, reserved = [], [], []

    class GpuIndex:
        def __init__(self, _resources, _device, index):
            self.add, self._search = index.add, index.search

        def search(self, queries, k):
            inside.append(self)
            time.sleep(0.01)
            most_inside.append(len(inside))
            inside.remove(self)
            return self._search(queries, k)

    faiss = pytest.importorskip("faiss")
    monkeypatch.setattr(faiss, "StandardGpuResources", lambda: SimpleNamespace(setTempMemory=reserved.append), False)
    monkeypatch.setattr(faiss, "index_cpu_to_gpu", GpuIndex, False)
    monkeypatch.setattr(search_module, "_gpu_resources", cache(search_module._gpu_resources.__wrapped__))
    rows = np.eye(4, dtype=np.float32)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: Search("faiss-gpu").index(rows).nearest(rows, 1).ravel().tolist(), range(8)))
    assert found == [[0, 1, 2, 3]] * 8 and max(most_inside) == 1
    assert len(reserved) == 1 and reserved[0] <= 2**28
