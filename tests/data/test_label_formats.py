"""Each format of label file gives the mask that geometry or another library says, or one clear error."""

import json
import os
import re

import globox
import numpy as np
import pytest
from PIL import Image, ImageOps
from skimage.measure import points_in_poly

from fedrobust import FedRobustError
from fedrobust.data.labels import text
from fedrobust.data.labels.reading import defect_classes, no_good_class, read_label_mask, read_labels

SIZE = WIDTH, HEIGHT = 64, 48
ROWS, COLUMNS = np.mgrid[:HEIGHT, :WIDTH] + 0.5  # the centres of the pixels
TRIANGLE = np.array([(8, 6), (56, 12), (24, 42)])


def upright_box(left, top, right, bottom):
    return (left < COLUMNS) & (right > COLUMNS) & (top < ROWS) & (bottom > ROWS)


def along_and_across(x, y, degrees):
    """Each pixel's place in axes that start at a point and are turned clockwise on the screen."""
    place = ((COLUMNS - x) + 1j * (ROWS - y)) * np.exp(-1j * np.radians(degrees))
    return place.real, place.imag


def turned_box(x, y, length, breadth, degrees):
    along, across = along_and_across(x, y, degrees)
    return (abs(along) < length / 2) & (abs(across) < breadth / 2)


def turned_ellipse(x, y, radius_x, radius_y, degrees):
    along, across = along_and_across(x, y, degrees)
    return np.hypot(along / radius_x, across / radius_y) < 1


def polygon(points):
    return points_in_poly(np.column_stack([COLUMNS.ravel(), ROWS.ravel()]), points).reshape(HEIGHT, WIDTH)


def write(path, content):
    path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return path


def mask_of(label, **options):
    return read_label_mask(label, label.with_name("part.png"), SIZE, **options)


def classes_of(label):
    return defect_classes(label, label.with_name("part.png"), no_good_class)


def overlap(found, expected):
    return (found & expected).sum() / (found | expected).sum()


def yolo(points, extra=""):
    return f"0 {' '.join(map(str, (np.array(points) / SIZE).ravel()))} {extra}\n"


def voc(inside, size="<size><width>64</width><height>48</height></size>"):
    return f"<annotation><filename>part.png</filename>{size}<object><name>rust</name>{inside}</object></annotation>"


def tags(**values):
    return "".join(f"<{name}>{value}</{name}>" for name, value in values.items())


def cvat(shapes):
    image = f'<image id="0" name="part.png" width="64" height="48">{shapes}</image>'
    return f'<?xml version="1.0" encoding="utf-8"?><annotations><version>1.1</version>{image}</annotations>'


def coco(size=SIZE, name="part.png", **annotation):
    return {
        "images": [{"id": 0, "file_name": name, "width": size[0], "height": size[1]}],
        "annotations": [{"image_id": 0, "category_id": 1} | annotation],
        "categories": [
            {"id": 0, "name": "my-project", "supercategory": "none"},
            {"id": 1, "name": "rust", "supercategory": "my-project"},
        ],
    }


def studio(*values, **annotation):
    results = [{"id": "r", "original_width": WIDTH, "original_height": HEIGHT, "value": value} for value in values]
    return [{"data": {"img": "/data/upload/3/1a2b3c4d-part.png"}, "annotations": [{"result": results} | annotation]}]


def percent(**pixels):
    return {key: 100 * value / (WIDTH if key in ("x", "width", "radiusX") else HEIGHT) for key, value in pixels.items()}


def runs_of(values):
    starts = np.flatnonzero(np.diff(values, prepend=~values[:1]))
    return values[starts], np.diff(starts, append=len(values))


def cvat_mask(mask, left, top):
    values, lengths = runs_of(mask.ravel())
    runs = ", ".join(map(str, [0] * int(values[0]) + lengths.tolist()))
    return f'<mask label="rust" rle="{runs}" left="{left}" top="{top}" width="{mask.shape[1]}" height="{len(mask)}"/>'


def brush(mask):
    """Label Studio's run lengths: long runs as one value, and short ones value by value."""
    rgba = np.repeat(255 * mask.ravel().astype(np.uint8), 4)
    bits = f"{len(rgba):032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}"
    for value, length in zip(*runs_of(rgba), strict=True):
        bits += f"111{length - 1:016b}{value:08b}" if length > 16 else f"001{length - 1:04b}" + f"{value:08b}" * length
    return np.packbits([bit == "1" for bit in bits]).tolist()


BOX = upright_box(8, 12, 24, 30)
TURNED = turned_box(30, 24, 40, 12, 30)
CORNERS = [
    (30 + z.real, 24 + z.imag) for z in np.array([-20 - 6j, 20 - 6j, 20 + 6j, -20 + 6j]) * np.exp(1j * np.pi / 6)
]
ELLIPSE = turned_ellipse(30, 24, 20, 8, 30)
FLAT_TRIANGLE = TRIANGLE.ravel().tolist()
VOC_BOX = tags(bndbox=tags(xmin=9, ymin=13, xmax=24, ymax=30))
VOC_TRIANGLE = {
    f"{axis}{n}": v + 0.5 for n, point in enumerate(TRIANGLE, 1) for axis, v in zip("xy", point, strict=True)
}
VOC_ROTATION = tags(attributes=tags(attribute=tags(name="rotation", value=30.0)))
STUDIO_BOX = percent(x=8, y=12, width=16, height=18)
RUST = {"labels": ["rust"]}

EXACT = {
    "YOLO box.txt": (yolo([(16, 21), (16, 18)]), BOX),
    "YOLO box with confidence, from Windows.txt": ("\ufeff" + yolo([(16, 21), (16, 18)], "0.87\r\n\r"), BOX),
    "YOLO box thinner than a pixel.txt": (yolo([(16.2, 21.2), (0.1, 0.1)]), upright_box(16, 21, 17, 22)),
    "VOC box.xml": (voc(VOC_BOX), BOX),
    "VOC box with decimals.xml": (voc(tags(bndbox=tags(xmin=9.2, ymin="13.0", xmax=23.9, ymax=30.1))), BOX),
    "VOC box with no size.xml": (voc(VOC_BOX, tags(size=tags(width=0, height=0))), BOX),
    "VOC box from 0.xml": (voc(tags(bndbox=tags(xmin=0, ymin=0, xmax=1, ymax=99))), upright_box(0, 0, 1, 48)),
    "CVAT box.xml": (cvat('<box label="rust" xtl="8.00" ytl="12" xbr="24" ybr="30"><attribute/></box>'), BOX),
    "CVAT mask.xml": (cvat(cvat_mask(ELLIPSE[5:45, 7:60], 7, 5)), ELLIPSE),
    "CVAT mask that starts marked.xml": (cvat(cvat_mask(BOX[12:30, 8:24], 8, 12)), BOX),
    "CVAT background on top.xml": (
        cvat(
            '<box label="background" z_order="1" xtl="24" ytl="0" xbr="64" ybr="48"/>'
            '<box label="rust" z_order="0" xtl="8" ytl="12" xbr="40" ybr="30"/>'
        ),
        BOX,
    ),
    "COCO box with no size.json": (coco((None, None), bbox=[8, 12, 16, 18]), BOX),
    "COCO box under a flat outline.json": (coco(segmentation=[[8, 12, 9, 13, 10, 14]], bbox=[8, 12, 16, 18]), BOX),
    "Label Studio box.json": (studio(STUDIO_BOX | {"rectanglelabels": ["rust"]}), BOX),
    "Label Studio box with its class apart.json": (studio(STUDIO_BOX, STUDIO_BOX | RUST, {"choices": ["deep"]}), BOX),
    "Label Studio brush.json": (studio({"format": "rle", "rle": brush(ELLIPSE), "brushlabels": ["rust"]}), ELLIPSE),
    "Label Studio JSON-MIN.json": (
        [
            {
                "image": "/data/local-files/?d=NG%5Cpart.png",
                "label": [STUDIO_BOX | RUST | {"original_width": WIDTH, "original_height": HEIGHT}],
                "annotator": 1,
                "annotation_id": 1,
            }
        ],
        BOX,
    ),
}
SLANTED = {
    "YOLO polygon.txt": (yolo(TRIANGLE), polygon(TRIANGLE)),
    "YOLO polygon with confidence.txt": (yolo(TRIANGLE, "0.5"), polygon(TRIANGLE)),
    "YOLO turned box.txt": (yolo(CORNERS), TURNED),
    "VOC polygon.xml": (voc(VOC_BOX + tags(polygon=tags(**VOC_TRIANGLE))), polygon(TRIANGLE)),
    "VOC box turned by CVAT.xml": (voc(tags(bndbox=tags(xmin=11, ymin=19, xmax=50, ymax=30)) + VOC_ROTATION), TURNED),
    "VOC box of roLabelImg.xml": (voc(tags(robndbox=tags(cx=30, cy=24, w=40, h=12, angle=np.pi / 6))), TURNED),
    "CVAT turned box.xml": (cvat('<box label="rust" xtl="10" ytl="18" xbr="50" ybr="30" rotation="30.0"/>'), TURNED),
    "CVAT polygon.xml": (cvat('<polygon label="rust" points="8,6;56.0,12;24,42"/>'), polygon(TRIANGLE)),
    "CVAT ellipse.xml": (cvat('<ellipse label="rust" cx="30" cy="24" rx="20" ry="8" rotation="30"/>'), ELLIPSE),
    "CVAT line.xml": (cvat('<polyline label="rust" points="10,20;30,20;50,20"/>'), upright_box(10, 16, 51, 26)),
    "CVAT points.xml": (
        cvat('<points label="rust" points="10,20;40,30"/>'),
        turned_ellipse(10.5, 20.5, 5.5, 5.5, 0) | turned_ellipse(40.5, 30.5, 5.5, 5.5, 0),
    ),
    "COCO flat polygon.json": (coco(segmentation=FLAT_TRIANGLE), polygon(TRIANGLE)),
    "COCO list of points.json": (coco(segmentation=TRIANGLE.tolist(), bbox=[8, 6, 48, 36]), polygon(TRIANGLE)),
    "COCO degenerate pieces.json": (coco(segmentation=[[], [1, 1, 5, 5], FLAT_TRIANGLE, [2] * 6]), polygon(TRIANGLE)),
    "COCO turned box.json": (coco(segmentation=[], bbox=[10, 18, 40, 12], attributes={"rotation": 30}), TURNED),
    "Label Studio turned box.json": (
        studio(percent(x=CORNERS[0][0], y=CORNERS[0][1], width=40, height=12) | {"rotation": 30} | RUST),
        TURNED,
    ),
    "Label Studio polygon.json": (studio({"points": (100 * TRIANGLE / SIZE).tolist()} | RUST), polygon(TRIANGLE)),
    "Label Studio ellipse.json": (
        studio(percent(x=30, y=24, radiusX=20, radiusY=8) | {"rotation": 30} | RUST),
        ELLIPSE,
    ),
    "Label Studio key point.json": (
        studio(percent(x=32, y=24, width=1) | RUST),
        turned_ellipse(32.5, 24.5, 5.5, 5.5, 0),
    ),
}
FORMS = EXACT | SLANTED


@pytest.mark.parametrize("name", FORMS)
def test_each_shape_marks_the_pixels_that_lie_in_it_and_keeps_its_class(tmp_path, name):
    content, expected = FORMS[name]
    write(tmp_path / "classes.txt", "rust\n")
    label = write(tmp_path / name, content)
    assert overlap(mask_of(label), expected) >= (1 if name in EXACT else 0.95)
    assert classes_of(label) == ["rust"]


@pytest.mark.parametrize("seed", range(3))
def test_boxes_that_globox_writes_are_read_back_in_every_format(tmp_path, seed):
    rng = np.random.default_rng(seed)
    starts = rng.integers(1, 30, (3, 2))
    boxes = np.hstack([starts, starts + rng.integers(1, 18, (3, 2))]).tolist()
    expected = np.any([upright_box(*box) for box in boxes], axis=0)
    names = ["rust", "pit <b>&", "Riß"]

    def annotations(first_pixel=0):
        shapes = [
            globox.BoundingBox(label=name, xmin=left + first_pixel, ymin=top + first_pixel, xmax=right, ymax=bottom)
            for name, (left, top, right, bottom) in zip(names, boxes, strict=True)
        ]
        return globox.AnnotationSet([globox.Annotation("part.png", SIZE, shapes)])

    write(tmp_path / "data.yaml", {"names": names})
    annotations().save_yolo_v5(tmp_path, label_to_id={name: number for number, name in enumerate(names)})
    annotations().save_coco(tmp_path / "coco.json", auto_ids=True)
    annotations().save_cvat(tmp_path / "cvat.xml")
    annotations(first_pixel=1).save_pascal_voc(tmp_path)
    for file in ("part.txt", "coco.json", "cvat.xml", "part.xml"):
        assert np.array_equal(mask_of(tmp_path / file), expected), file
        assert classes_of(tmp_path / file) == names, file


@pytest.mark.parametrize(
    ("file", "content", "name"),
    [
        ("labels/classes.txt", "\ufeffdent\r\nrust spot\r\n", "rust spot"),
        ("obj.names", "dent\nrust", "rust"),
        ("data.yaml", "nc: 2\nnames: ['dent', 'rust']", "rust"),
        ("data.yaml", "names:\n  0: dent\n  1: no", "no"),
        ("data.yaml", "exposure: 20", "1"),
    ],
)
def test_yolo_takes_its_class_names_from_a_file_beside_or_above_it(tmp_path, file, content, name):
    (tmp_path / "labels").mkdir()
    write(tmp_path / file, content)
    assert classes_of(write(tmp_path / "labels/part.txt", "1 0.5 0.5 0.1 0.1")) == [name]


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("part.txt", "Each line is a box, such as\n0 0.5 0.5 0.2 0.2\nwith the class first."),
        ("part.txt", "17 1250 30.5 12 400\n18 1251 30.5 12 400"),
        ("train.txt", "data/obj_train_data/part.png"),
        ("part.xml", "<camera><exposure>20</exposure></camera>"),
        ("part.xml", "<!DOCTYPE plist><plist><dict"),
        ("part.json", [{"data": {"gain": 2}}]),
        ("notes.json", {"categories": []}),
    ],
)
def test_a_readme_or_a_cameras_log_is_no_label(tmp_path, file, content):
    assert read_labels(write(tmp_path / file, content)) is None


def test_an_empty_file_a_skipped_task_and_a_good_class_mark_nothing(tmp_path):
    assert not mask_of(write(tmp_path / "part.txt", "\n")).any()
    assert classes_of(write(tmp_path / "tasks.json", studio(STUDIO_BOX | RUST, was_cancelled=True))) == []
    both = cvat(
        '<box label="OK" xtl="0" ytl="0" xbr="64" ybr="48"/><box label="x" xtl="8" ytl="12" xbr="24" ybr="30"/>'
    )
    assert np.array_equal(mask_of(write(tmp_path / "both.xml", both), is_good_class="OK".__eq__), BOX)


def test_a_class_of_the_whole_image_has_no_area(tmp_path):
    for file, content in {"a.xml": cvat('<tag label="rust"/>'), "a.json": studio({"choices": ["rust"]})}.items():
        assert classes_of(write(tmp_path / file, content)) == ["rust"]
        assert not mask_of(tmp_path / file).any()


def turned_photo(folder, orientation):
    """A photo that is stored as 64 x 48, and is white in BOX."""
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(255 * BOX.astype(np.uint8)).save(folder / "part.png", exif=exif)
    return folder / "part.png"


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_labels_with_the_size_from_before_the_exif_rotation_turn_with_the_photo(tmp_path, orientation):
    photo = turned_photo(tmp_path, orientation)
    shown = ImageOps.exif_transpose(Image.open(photo))
    for file, content in {"a.json": coco(bbox=[8, 12, 16, 18]), "a.xml": voc(VOC_BOX)}.items():
        assert np.array_equal(read_label_mask(write(tmp_path / file, content), photo, shown.size), np.array(shown) > 0)


@pytest.mark.parametrize(
    "content", [coco(bbox=[8, 50, 10, 10]), coco(bbox=[8, 12, 16, 18]) | {"info": {"contributor": "Label Studio"}}]
)
def test_upright_shapes_under_the_stored_size_are_refused(tmp_path, content):
    with pytest.raises(FedRobustError, match=r"a\.json: .*before its EXIF rotation"):
        read_label_mask(write(tmp_path / "a.json", content), turned_photo(tmp_path, 6), (HEIGHT, WIDTH))


ENTITIES = "".join(f'<!ENTITY e{n} "{f"&e{n - 1};" * 10}">' for n in range(1, 10))
BAD = {
    "has a DOCTYPE": ("a.xml", f'<!DOCTYPE annotation [<!ENTITY e0 "x">{ENTITIES}]><annotation>&e9;</annotation>'),
    "has a DOCTYPE, which": ("a.xml", '<!DOCTYPE a [<!ENTITY e SYSTEM "classes.txt">]><annotation>&e;</annotation>'),
    "not valid XML: no element found": ("a.xml", voc(VOC_BOX)[:-13]),
    "not valid XML: unknown encoding": ("a.xml", '<?xml version="1.0" encoding="none"?><annotation/>'),
    "object 1: bndbox: xmax: Field required": ("a.xml", voc(tags(bndbox=tags(xmin=1, ymin=1, ymax=5)))),
    "object 1 has neither": ("a.xml", voc("")),
    "export the task as 'CVAT for images'": ("a.xml", "<annotations><track/></annotations>"),
    "unknown shape 'cuboid'": ("a.xml", cvat("<cuboid/>")),
    "do not fill its box": ("a.xml", cvat('<mask rle="1, 2" left="0" top="0" width="2" height="2"/>')),
    "tags and attributes": ("a.xml", "<annotation>" + "<" * 2_000_000),
    "line 2: is not a class number": ("a.txt", "0 .5 .5 .1 .1\n0 .5 .5"),
    "line 3: its numbers must be shares": ("a.txt", "0 .5 .5 .1 .1\n\n0 .5 .5 nan .1"),
    "and not pixels": ("labels/a.txt", "0 16 21 16 18"),
    "line 1: its class 1 is not in": ("a.txt", "1 .5 .5 .1 .1"),
    "10,000 shapes": ("a.txt", "0 .5 .5 .1 .1\n" * 10_001),
    "200,000 points": ("a.txt", "0" + " .5" * 400_004),
    "a brush mask has another size": ("a.json", studio({"rle": brush(BOX[1:])})),
    "do not fill its image": ("a.json", studio({"rle": brush(BOX)[:-5]})),
    "task 1: a region is no rectangle": ("a.json", studio({"imageDataURL": "data:"})),
    "is no label file of": ("a.txt", "A readme."),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_label_file_is_refused_with_its_name_and_the_cause(tmp_path, cause):
    file, content = BAD[cause]
    (tmp_path / "labels").mkdir()
    write(tmp_path / "classes.txt", "rust")
    with pytest.raises(FedRobustError, match=f"^{re.escape(str(tmp_path / file))}.*{re.escape(cause)}"):
        mask_of(write(tmp_path / file, content))


def test_a_label_over_the_size_limit_is_refused_and_a_log_of_that_size_is_passed_over(tmp_path):
    for path in (write(tmp_path / "a.xml", "<annotation>"), write(tmp_path / "log.txt", "Started")):
        os.truncate(path, text.MOST_BYTES + 1)
    assert read_labels(tmp_path / "log.txt") is None
    with pytest.raises(FedRobustError, match=r"a\.xml: is over the limit of 67,108,864 bytes"):
        read_labels(tmp_path / "a.xml")


SPLINTERS = [
    "",
    "0",
    "-1",
    "9999999",
    "1e99",
    "nan",
    "null",
    "[]",
    "{}",
    '"x"',
    '"',
    "<",
    ",",
    ";",
    " ",
    "\n",
    "\0",
    "é",
]


@pytest.mark.parametrize("name", FORMS)
def test_a_damaged_file_gives_a_mask_or_one_line_that_names_it(tmp_path, name):
    words = re.findall(r"[\w.]+|\W", write(tmp_path / name, FORMS[name][0]).read_text("utf-8"))
    rng = np.random.default_rng(0)
    refused = 0
    for number in range(40):
        at = rng.integers(len(words))
        damaged = "".join([*words[:at], SPLINTERS[rng.integers(len(SPLINTERS))], *words[at + 1 :]])
        label = write(tmp_path / f"{number} {name}", damaged)
        try:
            assert mask_of(label).dtype == bool
        except FedRobustError as error:
            refused += 1
            assert str(error).startswith(str(label)) and "\n" not in str(error), damaged
            assert isinstance(error.__cause__, FedRobustError | None) or "not valid" in str(error), damaged
    assert refused
