"""Exports find their photos in plants' folders, manifests and the MVTec layout, however names are spelt."""

import json
import shutil
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image

from fedrobust import FedRobustError
from fedrobust.data.benchmarks import categories_in, find_categories
from fedrobust.data.confirmed import Confirmed
from fedrobust.data.intake import Intake
from fedrobust.data.inventory import MASK
from fedrobust.data.layout import load_category
from fedrobust.data.listing import Labels, list_camera_folders
from fedrobust.data.manifest import read_manifest
from fedrobust.data.plants import load_plants

LABELS = Labels(["OK"], ["NG"])
HASH = "0123456789abcdef0123456789abcdef"
BOX = np.zeros((16, 32), bool)
BOX[4:12, 8:16] = True
YOLO = "0 0.375 0.5 0.25 0.5\n"
FORMATS = ["yolo", "voc", "labelme", "coco", "cvat", "studio"]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return path


def photos(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(zlib.crc32(name.encode())).integers(60, 200, BOX.shape, np.uint8)).save(
            root / name
        )


def coco(*names):
    return {
        "images": [{"id": name, "file_name": name, "width": 32, "height": 16} for name in names],
        "annotations": [{"image_id": name, "category_id": 1, "bbox": [8, 4, 8, 8]} for name in names],
        "categories": [{"id": 1, "name": "Rust"}],
    }


def export(form, root, *names):
    """Marks BOX as rust on the photos, in the files that the tool would write. Returns each photo's file."""
    files = {}
    for name in names:
        stem = name.removesuffix(".png")
        if form == "yolo":
            write(root / "classes.txt", "Rust")
            files[name] = write(root / f"labels/{stem}.txt", YOLO)
        elif form == "voc":
            box = "<bndbox><xmin>9</xmin><ymin>5</ymin><xmax>16</xmax><ymax>12</ymax></bndbox>"
            content = f"<annotation><object><name>Rust</name>{box}</object></annotation>"
            files[name] = write(root / f"Annotations/{stem}.xml", content)
        elif form == "labelme":
            shape = {"label": "Rust", "points": [[8, 4], [15, 11]], "shape_type": "rectangle"}
            files[name] = write(root / f"labels/{stem}.json", {"shapes": [shape], "imageWidth": 32, "imageHeight": 16})
    if form == "coco":
        return dict.fromkeys(names, write(root / "_annotations.coco.json", coco(*names)))
    if form == "cvat":
        box = '<box label="Rust" xtl="8" ytl="4" xbr="16" ybr="12"/>'
        images = "".join(f'<image name="{name}" width="32" height="16">{box}</image>' for name in names)
        return dict.fromkeys(names, write(root / "annotations.xml", f"<annotations>{images}</annotations>"))
    if form == "studio":
        value = {"x": 25, "y": 25, "width": 25, "height": 50, "rectanglelabels": ["Rust"]}
        result = [{"original_width": 32, "original_height": 16, "value": value}]
        tasks = [{"data": {"image": f"/data/upload/1/{name}"}, "annotations": [{"result": result}]} for name in names]
        return dict.fromkeys(names, write(root / "project-1.json", tasks))
    return files


def listed(root, intake=None):
    return list_camera_folders(root, LABELS, intake or Intake())


def labels_in(listing):
    """Each labelled photo with its label, both from the root."""
    pairs = [(entry.path, entry.mask) for entry in listing.entries if entry.mask]
    return {
        path.relative_to(listing.root).as_posix(): mask.relative_to(listing.root).as_posix() for path, mask in pairs
    }


def loaded(listing):
    (category,) = load_plants(listing, [], 0, None, {}, {}, Confirmed(), Intake())
    return category


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("layout", ["plant", "manifest", "mvtec"])
def test_every_format_gives_a_mask_and_keeps_a_marked_photo_from_the_good_ones(tmp_path, form, layout):
    good, bad = ("train/good", "test/rust") if layout == "mvtec" else ("OK", "NG")
    photos(tmp_path, f"{good}/fine.png", f"{good}/misfiled.png", f"{bad}/part.png")
    files = export(form, tmp_path, "1a2b3c4d-part.png", "misfiled.png")
    if layout == "plant":
        category = loaded(listed(tmp_path))
    elif layout == "manifest":
        rows = ["path,label,mask", "OK/fine.png,OK,none", f"NG/part.png,NG,{files['1a2b3c4d-part.png']}"]
        is_export = len(set(files.values())) == 1
        rows.append(f"OK/misfiled.png,OK,{'' if is_export else files['misfiled.png']}")
        category = loaded(read_manifest(write(tmp_path / "list.csv", "\n".join(rows)), LABELS))
    else:
        category = load_category("plate", tmp_path)
    (sample,) = category.test
    assert np.array_equal(sample.truth.union(), BOX) and sample.folder == "rust"
    assert [photo.path.name for photo in category.train] == ["fine.png"]
    assert "misfiled.png: is filed as good" in str(category.notes)
    assert form != "yolo" or category.uses[tmp_path / "classes.txt"] == MASK


SAME_PHOTO = [
    ("images/1a2b3c4d-part.png", "part.png"),
    ("images/12345678-part.png", "part.png"),
    ("9f8e7d6c__1a2b3c4d-part.png", "1a2b3c4d-part.png"),
    ("1a2b3c4d-part_1.png", "part (1).png"),
    ("part.png", "1a2b3c4d-part.png"),
    (f"part-1_png.rf.{HASH}.jpg", "part 1.png"),
    (f"part_png.rf.{HASH}.jpg", f"part_png.rf.{HASH}.jpg"),
    ("part.png", f"part_png.rf.{HASH}.jpg"),
    ("Teil%20gr%C3%BCn.png", "Teil grün.png"),
    ("100%25.png", "100%25.png"),
    ("PART.PNG", "part.png"),
    ("grün.png", unicodedata.normalize("NFD", "grün.png")),
    (unicodedata.normalize("NFD", "grün.png"), "grün.png"),
]
OTHER_PHOTO = [
    ("1a2b3c4d-part.png", "9f8e7d6c-part.png"),
    (f"part_png.rf.{HASH}.jpg", f"part_png.rf.{HASH[::-1]}.jpg"),
    ("20270104-part.png", "part.png"),
    ("part_1.png", "part-1.png"),
]


@pytest.mark.parametrize(("written", "on_disk"), SAME_PHOTO + OTHER_PHOTO)
@pytest.mark.parametrize("form", ["yolo", "coco"])
def test_a_name_finds_its_photo_or_a_note_says_that_it_has_none(tmp_path, form, written, on_disk):
    photos(tmp_path, "OK/fine.png", f"NG/{on_disk}")
    (label,) = export(form, tmp_path, written).values()
    listing = listed(tmp_path)
    if (written, on_disk) in SAME_PHOTO:
        assert (listing.entries[0].mask, listing.notes) == (label, [])
    else:
        assert not labels_in(listing) and "no photo matches 1 of its 1" in listing.notes[0]


@pytest.mark.parametrize(
    "written", ["D:\\Plant\\ng\\Part.png", "/data/local-files/?d=plant/NG/part.png", "s3://bucket/NG/part.png?sig=a/b"]
)
def test_the_folders_of_any_system_or_url_tell_namesakes_apart(tmp_path, written):
    photos(tmp_path, "NG/part.png", "NG/late/part.png", "OK/part.png")
    write(tmp_path / "result.json", coco(written))
    assert labels_in(listed(tmp_path)) == {"NG/part.png": "result.json"}


def test_one_stem_with_two_extensions_is_told_apart_or_refused(tmp_path):
    photos(tmp_path, "OK/fine.png", "NG/a.png", "NG/a.bmp", "NG/b.png", "NG/b.bmp", "NG/c.png", "NG/c.bmp")
    write(tmp_path / "result.json", coco("NG/a.png", f"b_bmp.rf.{HASH}.jpg"))
    write(tmp_path / "NG/c.bmp.txt", YOLO)
    expected = {"NG/a.png": "result.json", "NG/b.bmp": "result.json", "NG/c.bmp": "NG/c.bmp.txt"}
    assert labels_in(listed(tmp_path)) == expected
    (tmp_path / "NG/c.bmp.txt").rename(tmp_path / "NG/c.txt")
    with pytest.raises(FedRobustError, match=r"c\.txt: could be the mask of .*name it c\.bmp\.txt"):
        listed(tmp_path)


def test_a_label_stays_with_the_photo_that_it_lies_beside(tmp_path):
    photos(tmp_path, "OK/1.png", "NG/1.png", "OK/2.png", "NG/2.png")
    write(tmp_path / "OK/1.txt", "")
    write(tmp_path / "NG/1.txt", YOLO)
    write(tmp_path / "OK/2.txt", YOLO)
    assert labels_in(listed(tmp_path)) == {"NG/1.png": "NG/1.txt", "OK/2.png": "OK/2.txt"}


def test_an_export_may_keep_its_own_copies_of_the_photos(tmp_path):
    photos(tmp_path, "OK/fine.png", "NG/part.png")
    (tmp_path / "images").mkdir()
    shutil.copy(tmp_path / "NG/part.png", tmp_path / "images/1a2b3c4d-part.png")
    write(tmp_path / "result.json", coco("images/1a2b3c4d-part.png"))
    assert labels_in(listed(tmp_path)) == {"NG/part.png": "result.json"}


def test_an_export_with_splits_is_read_in_ng_and_refused_with_advice_by_itself(tmp_path):
    photos(tmp_path, "OK/fine.png", "NG/train/images/a.png", "NG/valid/images/a.png")
    write(tmp_path / "NG/data.yaml", "names: [rust, pit]")
    write(tmp_path / "NG/train/labels/a.txt", YOLO)
    write(tmp_path / "NG/valid/labels/a.txt", "1" + YOLO[1:])
    assert not categories_in(tmp_path)
    kinds = {sample.photo.path.parts[-3]: sample.folder for sample in loaded(listed(tmp_path)).test}
    assert kinds == {"train": "rust", "valid": "pit"}
    with pytest.raises(FedRobustError, match="no folder of good ones; move the export into a folder NG"):
        find_categories(tmp_path / "NG")


def test_masks_that_name_no_photo_are_never_parts(tmp_path):
    photos(tmp_path, "OK/fine.png", "NG/part.png")
    for name in (
        "task-1-annotation-1-by-1-tag-rust-0.png",
        "SegmentationClass/part.png",
        "SegmentationObject/part.png",
    ):
        (tmp_path / "NG" / name).parent.mkdir(exist_ok=True)
        Image.fromarray(BOX).save(tmp_path / "NG" / name)
    listing = listed(tmp_path)
    assert len(listing.entries) == 2 and labels_in(listing) == {"NG/part.png": "NG/SegmentationClass/part.png"}


def test_at_a_private_site_a_bad_label_or_a_namesake_costs_no_photo_and_no_other_label(tmp_path):
    photos(tmp_path, "OK/fine.png", "NG/a.png", "NG/b.png", "NG/c.png", "NG/c.bmp", "NG/d.png")
    for stem in "acd":
        write(tmp_path / f"NG/{stem}.txt", YOLO)
    write(tmp_path / "NG/b.xml", "<annotation><object>")
    write(tmp_path / "NG/result.json", coco("d.png"))
    intake = Intake(is_private=True, must_not_fail=True)
    listing = listed(tmp_path, intake)
    assert len(listing.entries) == 6 and labels_in(listing) == {"NG/a.png": "NG/a.txt"}
    for note, cause in zip(intake.notes, ["not valid XML", "could be the mask of", "has two masks"], strict=True):
        assert cause in note


def test_a_manifest_finds_files_that_the_disk_spells_another_way(tmp_path):
    decomposed = unicodedata.normalize("NFD", "Teile/grün.png")
    photos(tmp_path, "OK/a.png", decomposed)
    write(tmp_path / "labels/x.txt", YOLO)
    manifest = write(tmp_path / "list.csv", "path,label,mask\nok\\A.PNG,OK,\nteile\\grün.png,NG,Labels\\X.txt")
    listing = read_manifest(manifest, LABELS)
    assert listing.entries[0].path.samefile(tmp_path / "OK/a.png")
    assert listing.entries[1].path.samefile(tmp_path / decomposed)
    assert listing.entries[1].mask.samefile(tmp_path / "labels/x.txt")


@pytest.mark.parametrize("within", ["", "export"])
def test_class_folders_under_train_valid_and_test_are_all_read(tmp_path, within):
    splits = ("train", "valid", "test")
    folder = tmp_path / within
    photos(folder, *(f"{split}/{name}/1.png" for split in splits for name in ("OK", "rust")))
    photos(folder, "train/pit/2.png", "train/Unlabeled/3.png", "test/OK/misfiled.png")
    write(folder / "test/OK/misfiled.txt", YOLO)
    write(folder / "valid/rust/1.txt", YOLO)
    (split,) = find_categories(tmp_path).values()
    assert split.train == [folder / "train/OK/1.png", folder / "valid/OK/1.png"]
    assert {(path.parts[-3], kind, mask) for path, kind, mask in split.tests} == {
        ("test", "good", None),
        ("test", "rust", None),
        ("valid", "rust", folder / "valid/rust/1.txt"),
        ("train", "rust", None),
        ("train", "pit", None),
    }
    assert list(split.contradicted) == [folder / "test/OK/misfiled.png"]


def test_a_benchmark_keeps_its_published_split(tmp_path):
    photos(tmp_path, "train/good/0.png", "train/old/0.png", "validation/good/0.png", "test/good/0.png")
    (tmp_path / "ground_truth").mkdir()
    (split,) = find_categories(tmp_path).values()
    assert (split.train, len(split.tests)) == ([tmp_path / "train/good/0.png"], 1)
