"""The live lab: one image, clean and shifted, with its heat maps."""

import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import streamlit as st
from matplotlib import colormaps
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
from fedrobust.dashboard.finding import holding, last_change, naming_errors
from fedrobust.data.images import FULL_DEPTH, peak_of, read_image, shallow_note
from fedrobust.detector.loading import load_model
from fedrobust.detector.storage import MODEL_FILE
from fedrobust.features.spec import Size
from fedrobust.report.audit_record import AUDIT_FILE, Source, read_audit
from fedrobust.report.words import plain

_IMAGES = 40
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
    """Every detector in the folders, and every model that an audit in them names."""
    found = {
        str(path): Choice(Source(name=str(path), model=str(path.resolve()), weights=None), data_root)
        for path in holding(folders, MODEL_FILE)
    }
    for folder in holding(folders, AUDIT_FILE):
        with naming_errors(folder):
            record = read_audit(folder)
            for source in record.models:
                found[f"{source.name} (audit {folder})"] = Choice(source, record.data, record.size)
    return found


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
        return DetectorSubject(source.name, model, config), {}, str(error)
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
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return np.array(picture.resize(size, Image.Resampling.BILINEAR) if size else picture)


def _enlarged(image: np.ndarray) -> Image.Image:
    factor = max(1, _SHOWN_WIDTH // image.shape[1])
    return Image.fromarray(image.repeat(factor, 0).repeat(factor, 1))


def _draw(subject: Subject, image: np.ndarray, shift: str, severity: int, method: str) -> None:
    versions = [image, shifted(image, shift, severity)]
    decisions = [subject.decide([version]) for version in versions]
    baseline = baseline_for(subject, image)
    label = int(decisions[0].labels[0])
    heats = [found.heat for version in versions if (found := explain(subject, version, method, label, baseline))]
    require(heats, "this model has no feature map for Grad-CAM")
    top = max(*(heat.max() for heat in heats), 1e-12)
    if isinstance(subject, DetectorSubject) and method == "anomaly_map":
        top = max(top, 1.5 * subject.threshold)  # or a good part would glow like a defect
    columns = st.columns(4)
    for n, title in enumerate(("Image", f"Shifted: {plain(shift)}, severity {severity}")):
        overlay = 0.3 * versions[n] + 0.7 * colormaps["inferno"](heats[n] / top, bytes=True)[..., :3]
        decision, score = subject.describe(decisions[n])
        columns[2 * n].image(_enlarged(versions[n]), markdown_text(title), width="stretch", output_format="PNG")
        columns[2 * n + 1].image(
            _enlarged(overlay.astype(np.uint8)), "Its heat map", width="stretch", output_format="PNG"
        )
        columns[2 * n].markdown(f"### {markdown_text(decision)}\n{score}")
    alike = similarity(*heats)
    held = "held" if decisions[1].labels[0] == label else "changed"
    st.info(
        f"The decision {held}. The heat maps share one scale. Their likeness, where 1 is the same, is "
        f"{shown(alike['ssim'])} in structure (SSIM) and {shown(alike['cosine'])} in direction (cosine)."
    )


def lab(folders: list[Path], data_root: Path | None) -> None:
    choices = _choices(folders, data_root)
    name = st.selectbox("Model", list(choices))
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
    caption = columns[0].selectbox("Image", list(images))
    shift = columns[1].selectbox("Disturbance", SHIFTS, SHIFTS.index("gaussian_blur"), plain)
    severity = columns[2].slider("Severity", 0, 5, 1)
    method = columns[3].selectbox("Heat map by", list(_METHODS)[bool(choice.size) :])
    upload = st.expander("Or your own image").file_uploader("Image", label_visibility="collapsed")
    if not upload and not caption:
        st.info(markdown_text(f"Upload an image. This model's own were not found: {reason}"))
        return
    image = _uploaded(upload.name, upload.getvalue(), choice.size, subject) if upload else images[caption or ""]
    with _ONE_AT_A_TIME, st.spinner("Working"):
        _draw(subject, image, shift, severity, _METHODS[method])
