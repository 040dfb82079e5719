import numpy as np
import pytest
from PIL import Image

from fedrobust.audit.settings import load_audit_config
from fedrobust.audit.shifts import CORRUPTIONS, SHIFTS, shifted
from fedrobust.audit.unrecognisable import unrecognisable
from fedrobust.cli import main
from fedrobust.data.synthetic import draw_part

IMAGE = np.array(draw_part(np.random.default_rng(0), 2, "stain")[0].resize((176, 144)))
EXACT = "gaussian_blur defocus_blur brightness contrast saturate pixelate jpeg_compression"


def change(image):
    return np.abs(np.asarray(image, float) - IMAGE).mean()


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_each_shift_is_as_strong_as_the_reference_librarys(name):
    reference = pytest.importorskip("imagecorruptions", exc_type=ImportError)
    assert set(CORRUPTIONS) == set(reference.get_corruption_names("all"))
    seeds = range(1 if name in EXACT or name == "zoom_blur" else 24 if name in ("fog", "frost") else 4)
    for severity in (2, 5):
        np.random.seed(0)  # noqa: NPY002 (the reference draws from the global generator)
        options = [{"seed": seed} if name in ("glass_blur", "impulse_noise") else {} for seed in seeds]
        theirs = [reference.corrupt(IMAGE, severity, name, **given) for given in options]
        ours = [shifted(IMAGE, name, severity, seed) for seed in seeds]
        if name in EXACT:  # the reference rounds down
            assert np.abs(ours[0].astype(int) - theirs[0]).max() <= 2
        else:
            assert np.mean(list(map(change, ours))) == pytest.approx(np.mean(list(map(change, theirs))), rel=0.25)


@pytest.mark.parametrize("size", [(32, 32), (9, 70)])
def test_shifts_are_seeded_and_keep_any_shape(size):
    image = np.array(Image.fromarray(IMAGE).resize(size))
    for name in SHIFTS:
        first, again = (shifted(image, name, 5) for _ in range(2))
        assert first.shape == image.shape and first.dtype == np.uint8 and np.array_equal(first, again), name
        assert not np.array_equal(first, image) and shifted(image, name, 0) is image, name
        assert shifted(np.zeros_like(image), name, 1).shape == image.shape
    assert not np.array_equal(shifted(image, "fog", 5), shifted(image, "fog", 5, seed=1))


def test_slight_shifts_have_the_sizes_stated_and_run_only_if_named():
    grey, dot = np.full((41, 41, 3), 200, np.uint8), np.zeros((41, 41, 3), np.uint8)
    dot[20, 20] = 255
    for name, levels in (("dimming", [198, 196, 194, 190, 184]), ("brightening", [202, 204, 206, 210, 216])):
        assert [shifted(grey, f"slight_{name}", n).mean() for n in range(1, 6)] == levels
    offsets = np.indices((41, 41)).reshape(2, -1) - 20
    for severity, pixels in enumerate([0.25, 0.5, 1, 2, 3], 1):
        weights = shifted(dot, "slight_movement", severity)[..., 0].ravel()
        assert np.hypot(*np.average(offsets, 1, weights)) == pytest.approx(pixels, abs=0.01)
    bell = 255 * np.exp(-np.square(offsets).sum(0) / 2) / (2 * np.pi)
    assert shifted(dot, "slight_blur", 5)[..., 0].ravel() == pytest.approx(bell, abs=0.5)
    assert len(load_audit_config("detector", None, {}).shifts.names) == 19
    assert load_audit_config("detector", None, {"shifts.names": "slight_blur"}).shifts.names == ["slight_blur"]


def test_unrecognisable_images_keep_what_they_should():
    dim = IMAGE // 4 + 100
    made = {name: images[0] for name, images in unrecognisable([dim], 0).items()}
    assert sorted(made["shuffled pixels"].reshape(-1, 3).tolist()) == sorted(dim.reshape(-1, 3).tolist())
    spectra = [np.abs(np.fft.fft2(image[..., 0])).ravel()[1:] for image in (dim, made["scrambled phase"])]
    assert np.corrcoef(*spectra)[0, 1] > 0.99
    assert all(abs(np.corrcoef(dim[..., 0].ravel(), image[..., 0].ravel())[0, 1]) < 0.5 for image in made.values())


def test_a_corrupted_copy_has_cifar_10_cs_layout(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
    np.savez(tmp_path / "d.npz", images=images, labels=[2, 0, 1])
    main(["audit", "corrupt", "--data", f"{tmp_path}/d.npz", "--output_dir", f"{tmp_path}/c", "--shift", "fog", "jpeg"])
    assert np.load(tmp_path / "c/labels.npy").tolist() == [2, 0, 1] * 5
    found = np.load(tmp_path / "c/jpeg_compression.npy")
    assert found.shape == (15, 32, 32, 3) and np.array_equal(
        found[3 * 3 + 1], shifted(images[1], "jpeg_compression", 4)
    )
