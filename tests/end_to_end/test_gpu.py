"""Each CUDA path against the CPU. Needs only torch, torchvision and timm: see experiments/benchmarks/gpu.py.

The same comparisons run with torch on the CPU in the GPU's place, so their code is tested everywhere.
"""

import tempfile
import unittest
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from fedrobust.bank.coreset import farthest_first
from fedrobust.bank.search import Search
from fedrobust.core.devices import memory_for
from fedrobust.core.errors import FedRobustError
from fedrobust.core.precision import full_precision
from fedrobust.detector.graph import DetectorGraph
from fedrobust.evaluation.heatmap import heat_map
from fedrobust.features.embedder import Embedder
from fedrobust.features.probes import probe_images
from fedrobust.features.spec import FeatureSpec
from fedrobust.models.memory_bank import MemoryBank
from fedrobust.models.merge import merge_aligned, simple_concatenate
from fedrobust.models.own_bank import WithOwnBank

SPEC = FeatureSpec("resnet18", "", ("layer2", "layer3"), 3, (96, 64), (0.45,) * 3, (0.25,) * 3)
DINO_SPEC = replace(SPEC, backbone="dinov2_small", layers=("2", "3"), size=(84, 56))


class TorchOnTheCpu(unittest.TestCase):
    device, search = "cpu:0", Search("torch-cpu")

    def setUp(self):
        self.rng = np.random.default_rng(0)
        self.rows = (3 + self.rng.standard_normal((1500, 24))).astype(np.float32)

    def test_coreset(self):
        self.rows[700:720] = self.rows[0]
        for k, start, radius in (
            (300, None, None),
            (2000, None, None),
            (80, self.rows[:70] + 0.5, None),
            (900, None, 5),
        ):
            picks = farthest_first(self.rows, k, start, radius, device=self.device).tolist()
            expected = farthest_first(self.rows, k, start, radius).tolist()
            self.assertEqual((picks[:1400], sorted(picks)), (expected[:1400], sorted(expected)))

    def test_search(self):
        bank, queries = self.rows[:1000], self.rows[990:]
        expected = np.sort(np.linalg.norm(queries[:, None] - bank, axis=2), 1)
        for k in (1, 3):
            found = MemoryBank.of(bank, neighbors=k).scorer(self.search)(queries)
            np.testing.assert_allclose(found, expected[:, :k].mean(1), rtol=1e-5)

    def test_aggregation(self):
        banks, options = np.split(self.rows, 5), {"sites": range(5), "bank_size": 100, "seed": 0}
        found = simple_concatenate(banks, **options, device=self.device)
        np.testing.assert_array_equal(found.rows, simple_concatenate(banks, **options).rows)
        ours, expected = (
            merge_aligned(banks, lambda s: s.mean(0), 50, 0, s) for s in (self.search, Search("torch-cpu"))
        )
        np.testing.assert_allclose(ours, expected, rtol=1e-5)

    def test_embedding_and_the_whole_detector(self):
        images = [Image.fromarray(self.rng.integers(0, 256, (300, 110, 3), np.uint8)) for _ in range(4)]
        with tempfile.TemporaryDirectory() as folder:
            torch.manual_seed(0)
            save_file(timm.create_model("resnet18", zero_init_last=False).state_dict(), weights := Path(folder) / "w")
            host, ours = Embedder(SPEC, weights), Embedder(SPEC, weights, self.device)
            expected, found = (np.array(list(e.embed(map(e.prepare, images)))) for e in (host, ours))
        np.testing.assert_allclose(found, expected, atol=1e-4 * expected.max())
        shared = replace(
            MemoryBank.joined(expected[1:].reshape(3, 96, -1), range(3)), quorum=1, consensus=2, neighbors=2
        )
        model = WithOwnBank(shared, shared.own_bank(expected[1, 0], 0))
        grid = model.scorer(Search("torch-cpu"))(expected[0])
        detector = SimpleNamespace(embedder=ours, features=SPEC, model=model, ignore=None, part_finder=None)
        frame = torch.tensor(np.array(images[0]), device=self.device).permute(2, 0, 1)[None] / 255
        with torch.no_grad(), full_precision(self.device):
            drawn = DetectorGraph(detector, (110, 300))(frame)[0].cpu().numpy()
        np.testing.assert_allclose(drawn, heat_map(grid, SPEC.size, (110, 300)), rtol=1e-4)

    def dino_patches(self, weights, precision, device):
        spec = replace(DINO_SPEC, precision=precision)
        embedder = Embedder(spec, weights, device)
        return np.array(list(embedder.embed(map(embedder.prepare, probe_images(spec.size)))))

    def test_dinov2_in_every_precision(self):
        """On the CPU, `int8` is torch's imitation here. test_runtime.py compares that with ONNX Runtime."""
        with tempfile.TemporaryDirectory() as folder:
            torch.manual_seed(0)
            network = timm.create_model("vit_small_patch14_dinov2", img_size=56, depth=3, init_values=0.3)
            save_file(network.state_dict(), weights := Path(folder) / "w")
            for precision, on_the_cpu, most_error in (
                ("float32", "float32", 1e-4),
                ("float16", "float32", 0.01),
                ("int8", "int8", 0.02),
                ("int8", "float32", 0.1),
            ):
                if precision == "float16" and self.device != "cuda":
                    continue
                found = self.dino_patches(weights, precision, self.device)
                expected = self.dino_patches(weights, on_the_cpu, "cpu:0")
                error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
                self.assertLess(error, most_error, precision)
                self.assertTrue(precision == on_the_cpu or error > 0, f"{precision} was not used")

    def test_lessons(self):
        try:
            from fedrobust.methods.lessons.bank import WhitenedBank
            from fedrobust.methods.lessons.model import BankWithLessons
        except ModuleNotFoundError as missing:
            if missing.name.startswith("fedrobust"):
                raise
            self.skipTest(f"a method needs fedrobust's dependencies, and {missing.name} is missing")
        dim, rng = 24, self.rng
        matrix, axes, directions = (rng.standard_normal((n, dim)).astype(np.float32) / 5 for n in (dim, dim, 2))
        bank = WhitenedBank(self.rows[:300] - 3, self.rows[300:320], matrix, self.rows[0], axes, np.ones((8, 8), bool))
        small = [np.float32(values) for values in ([1.5, 1.5], [0.3, 0.3], [0.4, 0.4], [0, 0.2])]
        location, spread, weights, offsets = small
        nobody = np.empty(0, int)
        model = BankWithLessons(
            bank, location, spread, directions, weights, offsets, self.rows[1] - 3, np.float32([2, 3]), nobody, nobody
        )
        patches = self.rows[1000:1064].reshape(8, 8, dim)
        expected = model.scorer(Search("torch-cpu"))(patches)
        np.testing.assert_allclose(model.scorer(self.search)(patches), expected, rtol=1e-3)
        with torch.no_grad(), full_precision(self.device):
            found = model.module().to(self.device)(torch.tensor(patches[None], device=self.device))
        np.testing.assert_allclose(found[0].cpu().numpy(), expected, rtol=1e-3)

    def test_gradients_are_in_full_precision(self):
        left, right = (torch.tensor(rows) for rows in (self.rows[:512], self.rows[512:1024]))

        def gradient(device, dtype):
            given = left.to(device, dtype, copy=True).requires_grad_()
            (given @ right.to(device, dtype).T).square().sum().backward()
            return given.grad.cpu().numpy()

        self.addCleanup(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("medium")
        with full_precision(self.device):
            np.testing.assert_allclose(gradient(self.device, torch.float32), gradient("cpu", torch.float64), rtol=1e-5)

    def test_a_full_device_names_the_setting(self):
        with self.assertRaisesRegex(FedRobustError, "GPU ran out .* lower its size"), memory_for("it", "its size"):
            if self.device == "cuda":
                torch.empty(2**42, device="cuda")
            raise torch.OutOfMemoryError


@unittest.skipUnless(torch.cuda.is_available(), "no CUDA device")
class TorchOnCuda(TorchOnTheCpu):
    device, search = "cuda", Search("torch-cuda")
