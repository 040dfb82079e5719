"""One mask in every form, the public benchmarks' layouts, workbooks, and the account of every file."""

import base64
import contextlib
import io
import json

import numpy as np
import openpyxl
import pytest
import tifffile
from helpers import encoded, small_config, table
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_tools

from fedrobust import FedRobustError, load_model
from fedrobust.cli import main
from fedrobust.core.files import parse_yaml
from fedrobust.data.files import files_below
from fedrobust.data.listing import Labels
from fedrobust.data.manifest import read_manifest
from fedrobust.data.masks import Annotations
from fedrobust.planning.assignment import make_plans
from fedrobust.planning.sources import load_categories
from fedrobust.simulation.run import simulate

SHAPE, BOX = (48, 64), (10, 20, 30, 32)  # left, top, and just outside right and bottom
LABELS = Labels(["OK"], ["NG"])


def boxed(left, top, right, bottom):
    mask = np.zeros(SHAPE, bool)
    mask[top:bottom, left:right] = True
    return mask


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict):
        path.write_text(json.dumps(content))
    else:
        (content if isinstance(content, Image.Image) else Image.fromarray(content)).save(path)
    return path


def photo(path):
    seed = list(str(path).encode())
    return save(path, np.random.default_rng(seed).integers(60, 200, SHAPE, np.uint8))


def palette(numbers, colours):
    image = Image.fromarray(numbers.astype(np.uint8))
    image.putpalette(colours)
    return image


def labelme(*shapes):
    return {"shapes": list(shapes), "imageHeight": SHAPE[0], "imageWidth": SHAPE[1], "imageData": None}


def coco(name, **annotation):
    image = {"id": 7, "file_name": name, "height": SHAPE[0], "width": SHAPE[1]}
    return {"images": [image], "annotations": [{"image_id": 7} | annotation]}


def forms(left, top, right, bottom):
    mask = boxed(left, top, right, bottom)
    white, classes = 255 * mask.astype(np.uint8), mask * (1 + boxed(left, top, left + 2, bottom))
    inner = [[left, top], [right - 1, top], [right - 1, bottom - 1], [left, bottom - 1]]
    flat, runs = mask.ravel("F"), coco_tools.encode(np.asfortranarray(mask, np.uint8))
    counts = np.diff([0, *np.flatnonzero(np.diff(flat)) + 1, flat.size]).tolist()
    patch = base64.b64encode(encoded(Image.fromarray(white[top:bottom, left:right]), "PNG")).decode()
    return {
        "white in alpha": np.dstack([np.full((*SHAPE, 3), 255, np.uint8), white]),
        "black in alpha": np.dstack([0 * white, white]),
        "opaque": np.dstack([white, white, white, 0 * white + 255]),
        "a bright and a dim class": np.array([0, 20, 240], np.uint8)[classes],
        "class numbers": np.array([0, 1, 40], np.uint8)[classes],
        "16-bit classes": np.array([0, 300, 60_000], np.uint16)[classes],
        "palette": palette(classes, [0, 0, 0, 0, 0, 64, 224, 224, 192]),
        "palette with a coloured ground": palette(classes, [68, 1, 84, 33, 145, 140, 253, 231, 37]),
        "palette with no colours": palette(classes, [0] * 9),
        "palette that starts with white": palette(~mask, [255, 255, 255, 0, 0, 0]),
        "palette on white": palette(classes, [255, 255, 255, 255, 0, 0, 0, 0, 0]),
        "palette with a black class": palette(classes, [0, 0, 0, 255, 0, 0, 0, 0, 0]),
        "red on white": np.dstack([0 * white + 255, 255 - white, 255 - white]),
        "classes from 1": (1 + classes).astype(np.uint8),
        "LabelMe with what to ignore": labelme(
            {"points": inner}, {"points": [[60, 1], [62, 5], [60, 5]], "label": "__ignore__"}
        ),
        "LabelMe polygon": labelme({"points": inner, "shape_type": "polygon"}),
        "LabelMe rectangle, drawn backwards": labelme({"points": inner[::-2], "shape_type": "rectangle"}),
        "LabelMe mask": labelme({"points": inner[::2], "shape_type": "mask", "mask": patch}),
        "COCO polygon": coco("a.jpg", segmentation=[[left, top, right, top, right, bottom, left, bottom]]),
        "COCO box": coco("x\\a.jpg", segmentation=[], bbox=[left, top, right - left, bottom - top]),
        "COCO runs": coco("a.jpg", segmentation={"size": SHAPE, "counts": counts}),
        "COCO packed runs": coco("a.jpg", segmentation={"size": SHAPE, "counts": runs["counts"].decode()}),
    }


def truth_of(path):
    return Annotations(path.parent, None).read(path, path.with_name("a.png"))


@settings(max_examples=8)
@given(st.integers(1, 20), st.integers(1, 20), st.integers(5, 25), st.integers(3, 20))
def test_one_mask_gives_the_same_region_in_every_form(tmp_path_factory, left, top, width, height):
    folder, box = tmp_path_factory.mktemp("masks"), (left, top, left + width, top + height)
    for name, content in forms(*box).items():
        truth = truth_of(save(folder / f"{name}.{'json' if isinstance(content, dict) else 'png'}", content))
        assert len(truth.defects) == 1 and np.array_equal(truth.union(), boxed(*box)), name


@pytest.mark.parametrize("name", [name for name, content in forms(*BOX).items() if isinstance(content, dict)])
def test_a_damaged_label_file_gives_a_mask_or_an_error_that_names_it(name, tmp_path):
    text, rng = json.dumps(forms(*BOX)[name]), np.random.default_rng(0)
    for number in range(60):
        at, path = rng.integers(len(text)), tmp_path / f"{number}.json"
        path.write_text(text[:at] + rng.choice(["", "9999999", "-", "[]", "e99", '"']) + text[at + 1 :])
        try:
            assert len(truth_of(path).shape) == 2
        except FedRobustError as error:
            assert str(path) in str(error)


def load(root, **changes):
    return load_categories(small_config(data__root=root, **changes), root)


def unused(category):
    return {(row.folder.rpartition("/")[2], row.count_of_files) for row in category.inventory if not row.used}


BESIDE = {
    "a_mask.png": 255 * boxed(*BOX).astype(np.uint8),
    "a.png": 255 * boxed(*BOX).astype(np.uint8),
    **dict.fromkeys(("A_seg.png", "mask_a.png", "a_mask_0.png", "a.jpg_mask.png", "a.bmp", "gt/a.png"), boxed(*BOX)),
    "masks/a.png": boxed(*BOX),
    "a.json": forms(*BOX)["LabelMe polygon"],
    "other.json": forms(*BOX)["LabelMe polygon"] | {"imagePath": "..\\NG\\a.jpg"},
    "_annotations.coco.json": forms(*BOX)["COCO polygon"],
}


@pytest.mark.parametrize("name", BESIDE)
@pytest.mark.parametrize(("good", "bad"), [("plate/train/good", "plate/test/stain"), ("north/OK", "north/NG")])
def test_a_mask_beside_its_photo_is_its_mask_and_never_a_part(tmp_path, name, good, bad):
    for number in range(6):
        photo(tmp_path / good / f"{number}.jpg")
    save(tmp_path / good / "0_mask.png", np.zeros(SHAPE, np.uint8))
    photo(tmp_path / bad / "a.jpg"), save(tmp_path / bad / name, BESIDE[name])
    (category,) = load(tmp_path)
    (defective,) = (sample for sample in category.test if sample.defective)
    assert np.array_equal(defective.truth.union(), boxed(*BOX)) and unused(category) == {(good.rpartition("/")[2], 1)}
    assert len(category.train) + len(category.test) == 7


def test_photos_that_only_have_a_masks_name_or_folder_stay_photos(tmp_path):
    for name in (
        "OK/0.jpg",
        "OK/0.png",
        "OK/1_mask.png",
        "OK/labels/0.png",
        "OK/2.png",
        "NG/mask/2.png",
        "OK/2_label.png",
    ):
        photo(tmp_path / "north" / name)
    save(tmp_path / "north/NG/mask/1.png", np.full(SHAPE, 255, np.uint8))
    save(tmp_path / "north/NG/of_no_photo_mask.png", boxed(*BOX))
    (tmp_path / "north/OK/0.json").touch()
    (category,) = load(tmp_path)
    assert len(category.train) + len(category.test) == 8


def test_a_coco_name_that_fits_two_photos_is_refused(tmp_path):
    for name in ("train/good/0.png", "test/hole/a.png", "test/stain/a.png"):
        photo(tmp_path / name)
    save(tmp_path / "coco.json", forms(*BOX)["COCO polygon"])
    with pytest.raises(FedRobustError, match=r"coco\.json: its image a\.jpg could be .*hole.* or .*stain"):
        load(tmp_path)


def test_a_mask_in_a_tiff_of_booleans_or_a_dim_jpeg_is_one_region(tmp_path):
    tifffile.imwrite(tmp_path / "m.tif", boxed(*BOX))
    for path in (tmp_path / "m.tif", save(tmp_path / "m.jpg", 128 * boxed(*BOX).astype(np.uint8))):
        assert np.array_equal(truth_of(path).union(), boxed(*BOX))


def test_coco_runs_must_fill_the_image_and_an_entry_of_another_folder_is_not_taken(tmp_path):
    with pytest.raises(FedRobustError, match="do not fill"):
        truth_of(save(tmp_path / "short.json", coco("a.jpg", segmentation={"size": SHAPE, "counts": [100, 50]})))
    for name in ("OK/a.png", "OK/b.png", "OK/c.png", "NG/a.png"):
        photo(tmp_path / "north" / name)
    save(tmp_path / "north/coco.json", coco("OK/a.png", bbox=[1, 1, 5, 5]))
    assert not any(sample.truth for sample in load(tmp_path / "north")[0].test)


def test_a_folders_label_holds_wherever_it_lies(tmp_path):
    for name in ("plate/train/good/0.png", "plate/test/normal/0.png", "north/OK/0.png", "north/OK/NG/1.png"):
        photo(tmp_path / name)
    assert [sample.defective for sample in load(tmp_path / "plate")[0].test] == [False]
    with pytest.raises(FedRobustError, match=r"OK/NG: is named as a folder of defective parts"):
        load(tmp_path / "north")


def test_what_a_manifest_leaves_out_is_said(tmp_path):
    for name in ("OK/0.png", "OK/1.png", "NG/0.png", "OK/2.png", "NG/1.png", "more/0.png"):
        photo(tmp_path / name)
    save(tmp_path / "m.png", boxed(*BOX))
    text = "path,label,mask,group,note\nOK/0.png,OK,,lot,\nOK/2.png,OK,,other,\nOK/1.png,OK,,,5 inch\n"
    text += "NG/0.png,NG,m.png\nNG/1.png,NG\n"
    (tmp_path / "m.csv").write_text(text)
    (plan,) = make_plans(small_config(data__manifest=tmp_path / "m.csv"), tmp_path)
    assert all(said in str(plan.notes) for said in ("more: 1 file", "1 of 2 defective", "1 good images have no group"))
    (tmp_path / "m.csv").write_text(text.replace("5 inch", '"5 inch'))
    with pytest.raises(FedRobustError, match="quote further up is not closed"):
        read_manifest(tmp_path / "m.csv", LABELS)


def visa(root, images):
    rows = [f"plate,{split},{label},{image},{mask}" for split, label, image, mask in images]
    save(root / "split_csv/other.json", {})
    (root / "split_csv/1cls.csv").write_text("\n".join(["object,split,label,image,mask", *rows]))


def real_iad(root, images):
    def views(wanted):
        return [
            {"anomaly_class": "AK" if mask else "OK", "image_path": image[19:], "mask_path": mask[19:] or None}
            for split, _, image, mask in images
            if split == wanted
        ]

    save(root / "realiad_jsons/realiad_jsons/plate.json", {"train": views("train"), "test": views("test")})


# Training, good and defective images, the mask, a file that is not used, and what writes the split.
BENCHMARKS = {
    "MPDD": (
        "train/good/{}.png",
        "test/good/0.png",
        "test/hole/0.png",
        "ground_truth/hole/0_mask.png",
        "x/0.png",
        None,
    ),
    "BTAD": ("train/ok/{}.bmp", "test/ok/0.bmp", "test/ko/0.bmp", "ground_truth/ko/0.png", "x/0.png", None),
    "MVTec AD 2": (
        *("train/good/{}_regular.png", "test_public/good/0_shift_1.png", "test_public/bad/0_regular.png"),
        *("test_public/ground_truth/bad/0_regular_mask.png", "test_private/0_regular.png", None),
    ),
    "VisA": (
        *("Data/Images/Normal/{}.JPG", "Data/Images/Normal/9.JPG", "Data/Images/Anomaly/0.JPG"),
        *("Data/Masks/Anomaly/0.png", "x/0.png", visa),
    ),
    "Real-IAD": ("OK/S{}/C1.jpg", "NG/AK/S9/C2.jpg", "NG/AK/S9/C1.jpg", "NG/AK/S9/C1.png", "x/0.png", real_iad),
}


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_benchmark_is_read_as_it_downloads_and_every_file_is_accounted_for(tmp_path, name):
    *paths, write_split = BENCHMARKS[name]
    prefix = "realiad_1024/plate/" if name == "Real-IAD" else "plate/"
    train, good, bad, mask, other = (prefix + path for path in paths)
    images = [("train", "normal", train.format(n), "") for n in range(3)]
    images += [("test", "normal", good, ""), ("test", "anomaly", bad, mask)]
    for path in (other, *(image for _, _, image, _ in images)):
        photo(tmp_path / path)
    save(tmp_path / mask, boxed(*BOX))
    if write_split:
        write_split(tmp_path, images)
    for root in (tmp_path, tmp_path / prefix):
        (category,) = load(root)
        assert (category.name, len(category.train), category.sites) == ("plate", 3, [])
        tests = {sample.defective: sample for sample in category.test}
        assert len(category.test) == 2 and tests[False].photo.path == tmp_path / good
        assert np.array_equal(tests[True].truth.union(), boxed(*BOX))
        assert sum(row.count_of_files for row in category.inventory) == len(list(files_below(root)))
    assert unused(category) == {(other.split("/")[-2], 1)}
    if name == "VisA":
        (listed,) = load_categories(small_config(data__manifest=tmp_path / "split_csv/1cls.csv"), tmp_path)
        assert (listed.name, len(listed.sites), len(listed.train), len(listed.test)) == ("plate", 1, 3, 2)


def workbook(*sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def test_a_manifest_is_the_same_as_a_workbook_or_as_unicode_text(tmp_path):
    rows = [("path", "site", "label", "group"), ("é.png", 1, "OK", 12.0), ("b.png", 1, "NG", None)]
    text = "path\tsite\tlabel\tgroup\r\né.png\t1\tOK\t12\r\nb.png\t1\tNG\t\r\n"
    photo(tmp_path / "é.png"), photo(tmp_path / "b.png")
    files = {
        "a.csv": text.encode(),
        "a.txt": text.encode("utf-16"),
        "a.xlsx": workbook([["Notes"]], [["Title"], [], *rows]),
    }
    found, rng = [], np.random.default_rng(0)
    for name, content in files.items():
        (path := tmp_path / name).write_bytes(content)
        found.append(read_manifest(path, LABELS).entries)
        for at in rng.integers(len(content), size=30):
            path.write_bytes(content[:at] + rng.bytes(1) + content[at + 1 :] * (at % 2))
            with contextlib.suppress(FedRobustError):
                assert len(read_manifest(path, LABELS).entries) <= 2
    assert found[0] == found[1] == found[2] and [(e.site, e.group) for e in found[0]] == [("1", "12"), ("1", "")]
    (tmp_path / "a.xlsx").write_bytes(workbook(rows, rows))
    with pytest.raises(FedRobustError, match=r"a\.xlsx: its sheets .* all list images"):
        read_manifest(tmp_path / "a.xlsx", LABELS)


def test_a_manifest_with_too_many_sites_is_refused_before_any_image_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("fedrobust.data.plants.MAX_SITES", 2)
    for name in "abc":
        (tmp_path / name).touch()
    (tmp_path / "m.csv").write_text("path,site,label\na,1,OK\nb,2,OK\nc,3,OK")
    with pytest.raises(FedRobustError, match="3 sites, which is over the limit"):
        load_categories(small_config(data__manifest=tmp_path / "m.csv"), tmp_path)


def test_no_break_spaces_from_a_web_page_are_spaces_except_within_a_value():
    text = "seed:\xa07\xa0\nmodel:\n\xa0\xa0layers: [a,\xa0b]\n\xa0\xa0weights:\xa0my\xa0file\n"
    assert parse_yaml(text.encode(), "f") == {"seed": "7", "model": {"layers": ["a", "b"], "weights": "my\xa0file"}}


def test_a_10_bit_camera_scores_as_its_8_bit_twin_and_names_stay_text(weights, tmp_path, caplog):
    for root in ("eight", "ten"):
        for number in range(8):
            values = np.random.default_rng(number).integers(60, 200, SHAPE, np.uint8)
            path = tmp_path / root / "line_$1_$2" / ("NG" if number > 6 else "OK") / f"cam_$1_${number}.png"
            save(path, values if root == "eight" else np.rint(values * (1023 / 255)).astype(np.uint16))
    (tmp_path / "ten/line_$1_$2/NG/b.raw").touch()
    for chosen in ({}, {"preprocessing__bit_depth": 16}):
        with pytest.raises(FedRobustError, match=r"line_\$1_\$2: .*preprocessing\.bit_depth: 10"):
            make_plans(small_config(data__root=tmp_path / "ten", **chosen), tmp_path)
    (plan,) = make_plans(small_config(data__root=tmp_path / "ten", preprocessing__bit_depth=12), tmp_path)
    assert "preprocessing.bit_depth: 10" in str(plan.notes) and "such as b.raw" in str(plan.notes)
    simulate(small_config(data__root=tmp_path / "ten", output__dir=tmp_path / "out", preprocessing__bit_depth=10))
    assert sum(int(row["files"]) for row in table(tmp_path / "out/default/files.csv")) == 9
    model = load_model(folder := tmp_path / "out/default/sites/line_$1_$2")
    twin = model.predict(tmp_path / "eight/line_$1_$2/NG/cam_$1_$7.png").score
    assert model.predict(path).score == model.predict(np.asarray(Image.open(path))).score == twin
    assert twin == pytest.approx(
        max(float(row["score"]) for row in table(folder / "../../test_scores.csv") if "NG" in row["path"])
    )
    main(["predict", "--model", str(folder), "--output_dir", str(tmp_path / "scored"), str(path.parent)])
    assert [float(row["score"]) for row in table(tmp_path / "scored/predictions.csv")] == [twin]
    assert [row["path"] for row in table(tmp_path / "scored/skipped.csv")] == [str(path.with_name("b.raw"))]


def test_a_backbone_gets_its_own_normalisation_if_asked_and_a_note_if_not(tmp_path):
    photo(tmp_path / "train/good/0.png")

    def planned(backbone, **changes):
        config = small_config(data__root=tmp_path, model__backbone=backbone, federated__num_clients=1, **changes)
        (plan,) = make_plans(config, tmp_path)
        return plan.features().mean, " ".join(plan.notes)

    mean, notes = planned("inception_v3.tf_in1k")
    assert mean == (0.485, 0.456, 0.406) and "normalize_as_trained" in notes
    mean, notes = planned("inception_v3.tf_in1k", preprocessing__normalize_as_trained=True)
    assert mean == (0.5, 0.5, 0.5) and "normalize_as_trained" not in notes + planned("resnet18")[1]
    assert "wide_resnet50_2.tv_in1k" in planned("wide_resnet50_2")[1]
    assert "paper" not in planned("wide_resnet50_2.tv_in1k")[1]
