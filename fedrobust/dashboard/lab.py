"""The live lab: one image, clean and shifted, with its heat maps."""

import tempfile
import threading
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import streamlit as st
from PIL import Image

from fedrobust.audit.classifier import inputs as classifier_inputs
from fedrobust.audit.detector import inputs as detector_inputs
from fedrobust.audit.detector.subject import DetectorSubject
from fedrobust.audit.explanations import baseline_for, explain, similarity
from fedrobust.audit.settings import load_audit_config
from fedrobust.audit.shifts import SHIFTS, shifted
from fedrobust.audit.subject import Subject
from fedrobust.classifiers.data import read_labelled
from fedrobust.classifiers.loading import load_classifier
from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.text import markdown_text, shown
from fedrobust.dashboard.drawing import IN_THE_URL
from fedrobust.dashboard.finding import holding, last_change, naming_errors
from fedrobust.data.images import FULL_DEPTH, peak_of, read_image, shallow_note
from fedrobust.detector.detector import Detector
from fedrobust.detector.loading import load_model
from fedrobust.detector.storage import MODEL_FILE
from fedrobust.evaluation.heatmap import painted
from fedrobust.features.spec import Size
from fedrobust.line.inspector import Frame, fit_view
from fedrobust.line.record import ERROR, MODELS, Record
from fedrobust.line.tables import RECORD_FILE
from fedrobust.report.audit_record import AUDIT_FILE, Source, read_audit
from fedrobust.report.words import plain

_IMAGES = 40
_DECISIONS = 2000  # of a line, that are searched for kept frames
_UPLOAD = "your own image"
_SHOWN_WIDTH = 512
_SHORTEST_SIDE = 16
_LONGEST_SIDE = 2048
_METHODS = {"Anomaly map": "anomaly_map", "Grad-CAM": "grad_cam", "Integrated Gradients": "integrated_gradients"}
_ONE_AT_A_TIME = threading.Lock()  # browser tabs share the models


@dataclass(frozen=True)
class Choice:
    """A classifier has a `size`, and a detector none."""

    source: Source
    data: Path | None
    size: Size | None = None


def _choices(folders: list[Path], data_root: Path | None) -> dict[str, Choice]:
    """Every detector in the folders, those that their lines have judged with, and every model that an audit names."""
    of_lines = [record / MODELS for record in holding(folders, RECORD_FILE)]
    found = {
        str(path): Choice(Source(name=str(path), model=str(path.resolve()), weights=None), data_root)
        for path in holding([*folders, *of_lines], MODEL_FILE)
    }
    for folder in holding(folders, AUDIT_FILE):
        with naming_errors(folder):
            record = read_audit(folder)
            for source in record.models:
                found[f"{source.name} (audit {folder})"] = Choice(source, record.data, record.size)
    return found


def _kept_by_its_line(folder: Path, model: Detector) -> dict[str, np.ndarray]:
    """For a model in a line's record, the latest frames that the record has kept, by caption."""
    line = folder.parent.parent
    if folder.parent.name != MODELS or not (line / RECORD_FILE).is_file():
        return {}
    with closing(Record(line)) as record:
        kept = [row for row in record.latest(_DECISIONS) if row["image"] and row["decision"] != ERROR]
        paths = {f"decision {row['id']}: {row['decision']}": record.image_path(row["image"]) for row in kept[:_IMAGES]}
    images = {}
    for caption, path in paths.items():
        with suppress(FedRobustError):  # the line may have deleted it since
            images[caption] = np.array(model.read(path))
    return images


@st.cache_resource(max_entries=3, show_spinner="Loading the model")
def _open(key: str, _choice: Choice) -> tuple[Subject, dict[str, np.ndarray], str]:
    """The model, its images by caption, and why there are none."""
    source = _choice.source
    config = load_audit_config("classifier" if _choice.size else "detector", None, {"images": _IMAGES})
    if _choice.size and _choice.data:
        data = read_labelled(_choice.data)
        classifier = load_classifier(source.model, source.weights)
        subject = classifier_inputs.subject_of(source.name, classifier, data, _choice.size, config, "auto")
        examples = classifier_inputs.examples_of(data, _IMAGES, _choice.size, 0)
        names = [data.classes[label] if data.classes else f"class {label}" for label in examples.labels]
        return subject, {f"{n + 1}: {name}": examples.images[n] for n, name in enumerate(names)}, ""
    model = load_model(source.model, weights=source.weights)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            category = detector_inputs.open_category(Path(source.model), model, _choice.data, Path(scratch))
            examples = detector_inputs.examples_of(category, config, set())
            references = detector_inputs.references_of(category)
    except FedRobustError as error:
        return DetectorSubject(source.name, model, config), _kept_by_its_line(Path(source.model), model), str(error)
    order = np.argsort(-examples.labels, kind="stable")
    images = {f"{n + 1}: {('good', 'defective')[examples.labels[i]]}": examples.images[i] for n, i in enumerate(order)}
    return DetectorSubject(source.name, model, config, references), images, ""


def _uploaded(name: str, content: bytes, size: Size | None, subject: Subject) -> np.ndarray:
    depth = subject.model.features.bit_depth if isinstance(subject, DetectorSubject) else FULL_DEPTH
    picture = read_image(name, content, depth)
    note = shallow_note(peak_of(picture), depth)
    if note:
        st.warning(markdown_text(f"{name}: {note}"))
    require(min(picture.size) >= _SHORTEST_SIDE, f"{name} is too small: a side needs {_SHORTEST_SIDE} pixels")
    if not (isinstance(subject, DetectorSubject) and subject.model.reference):  # which refuses any other size
        picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return np.array(picture.resize(size, Image.Resampling.BILINEAR) if size else picture)


def _shown(picture: Image.Image) -> Image.Image:
    size = (_SHOWN_WIDTH, max(1, _SHOWN_WIDTH * picture.height // picture.width))
    return picture.resize(size, Image.Resampling.NEAREST if picture.width < _SHOWN_WIDTH else Image.Resampling.BOX)


def _refusal(subject: Subject, name: str, image: np.ndarray) -> str:
    """Why a line would not judge this frame, if it would not."""
    if not isinstance(subject, DetectorSubject):
        return ""
    try:
        fit_view(Frame(name, None, Image.fromarray(image)), subject.model)
    except FedRobustError as error:
        return f"No verdict, as a line would refuse this frame. {error}."
    return ""


def _draw(subject: Subject, image: np.ndarray, shift: str, severity: int, method: str) -> None:
    versions = {"Image": image}
    refusal = _refusal(subject, "The image", image)
    if not refusal:
        disturbed = shifted(image, shift, severity)
        refusal = _refusal(subject, "The shifted image", disturbed)
        versions[f"Shifted: {plain(shift)}, severity {severity}"] = disturbed
    judged = list(versions.values())[: len(versions) - bool(refusal)]
    decisions = [subject.decide([version]) for version in judged]
    heats = _heat_maps(subject, judged, method, int(decisions[0].labels[0])) if judged else []

    columns = st.columns(4)
    pictures = [_shown(Image.fromarray(version)) for version in versions.values()]
    for column, title, picture in zip(columns[::2], versions, pictures, strict=False):
        column.image(picture, markdown_text(title), width="stretch", output_format="PNG")
    for at, (heat, decided) in enumerate(zip(heats, decisions, strict=True)):
        coloured = painted(pictures[at], heat, *_scale(subject, heats, method))
        columns[2 * at + 1].image(coloured, "Its heat map", width="stretch", output_format="PNG")
        decision, score = subject.describe(decided)
        columns[2 * at].markdown(f"### {markdown_text(decision)}\n{score}")
    if refusal:
        st.warning(markdown_text(refusal))
        return
    alike = similarity(*heats)
    held = "held" if decisions[0].labels[0] == decisions[1].labels[0] else "changed"
    st.info(
        f"The decision {held}. The heat maps share one scale. Their likeness, where 1 is the same, is "
        f"{shown(alike['ssim'])} in structure (SSIM) and {shown(alike['cosine'])} in direction (cosine)."
    )


def _heat_maps(subject: Subject, versions: list[np.ndarray], method: str, label: int) -> list[np.ndarray]:
    baseline = baseline_for(subject, versions[0])
    heats = [found.heat for version in versions if (found := explain(subject, version, method, label, baseline))]
    require(heats, "this model has no feature map for Grad-CAM")
    return heats


def _scale(subject: Subject, heats: list[np.ndarray], method: str) -> tuple[float, float]:
    """The values at which the colour sets in and is full. A good part must not glow like a defect."""
    top = max(float(heat.max()) for heat in heats)
    if isinstance(subject, DetectorSubject) and method == "anomaly_map":
        top = max(top, 1.2 * subject.threshold)
    return float(np.median(heats[0])), top


def _show_the_upload() -> None:
    """A new upload is chosen at once, and the list can be chosen from again afterwards."""
    if st.session_state["upload"]:
        st.session_state["shown"] = _UPLOAD


def lab(folders: list[Path], data_root: Path | None) -> None:
    choices = _choices(folders, data_root)
    name = st.selectbox("Model", list(choices), key="model", **IN_THE_URL)
    if not name:
        st.info("No model was found. Make one with `fedrobust simulate`.")
        return
    choice = choices[name]
    # An audit can name any module:factory, so none is imported without a click.
    if (
        ":" in choice.source.model
        and choice.size
        and not st.checkbox(f"Import and run {markdown_text(choice.source.model)}")
    ):
        return
    subject, images, reason = _open(repr((choice, last_change(choice.source.model, choice.source.weights))), choice)
    columns = st.columns(4)
    upload = st.expander("Or your own image").file_uploader(
        "Image", key="upload", on_change=_show_the_upload, label_visibility="collapsed"
    )
    caption = columns[0].selectbox("Image", [*images, *([_UPLOAD] if upload else [])], key="shown", **IN_THE_URL)
    usual_shift = SHIFTS.index("gaussian_blur")
    shift = columns[1].selectbox("Disturbance", SHIFTS, usual_shift, plain, key="shift", **IN_THE_URL)
    severity = columns[2].slider("Severity", 0, 5, 1, key="severity", **IN_THE_URL)
    method = columns[3].selectbox("Heat map by", list(_METHODS)[bool(choice.size) :], key="heat", **IN_THE_URL)
    if not caption:
        st.info(markdown_text(f"Upload an image. This model's own were not found: {reason}"))
        return
    image = (
        _uploaded(upload.name, upload.getvalue(), choice.size, subject)
        if upload and caption == _UPLOAD
        else images[caption]
    )
    with _ONE_AT_A_TIME, st.spinner("Working"):
        _draw(subject, image, shift, severity, _METHODS[method])
