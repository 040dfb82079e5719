import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import table
from PIL import Image

from fedrobust import load_model
from fedrobust.audit import explanations
from fedrobust.audit.ball import Ball
from fedrobust.audit.cascade import Cascade
from fedrobust.audit.detector import duration
from fedrobust.audit.detector.inputs import examples_of, open_audit, open_category, references_of
from fedrobust.audit.detector.subject import DetectorSubject, handled_by_detector
from fedrobust.audit.naming import name_sources
from fedrobust.audit.runner import SHARED_PARTS
from fedrobust.audit.settings import load_audit_config
from fedrobust.audit.shifts import shifted
from fedrobust.audit.subject import Decisions, as_tensor
from fedrobust.cli import main


@pytest.fixture
def cascade(plant_run, tmp_path):
    def make(images, **changes):
        settings = {key.replace("__", "."): value for key, value in changes.items()}
        config = load_audit_config("detector", None, {"images": images, "adversarial.restarts": 0} | settings)
        model = load_model(folder := plant_run / "out/default/sites/a")
        category = open_category(folder, model, None, tmp_path)
        return Cascade(
            DetectorSubject("a", model, config, references_of(category)), examples_of(category, config, set())
        )

    return make


@pytest.mark.parametrize(("norm", "epsilons"), [("linf", [0, 0.5 / 255, 8 / 255, 32 / 255]), ("l2", [0, 0.3, 3, 12])])
def test_attacks_stay_in_their_ball_are_confirmed_by_predict_and_beat_noise(cascade, norm, epsilons):
    made = cascade(4, adversarial__attacks="momentum", adversarial__steps=25)
    steps, model = made.run(norm, epsilons), made.subject.model
    for step in steps:
        for clean, image, label, by in zip(
            made.examples.images, step.images, made.examples.labels, step.by, strict=True
        ):
            levels = image if image.dtype == np.uint8 else 255 * image
            assert np.abs(levels - np.rint(levels)).max() < 1e-3
            saved = np.rint(levels).astype(np.uint8)
            size = np.linalg.norm((saved.astype(float) - clean).ravel(), np.inf if norm == "linf" else 2)
            assert size <= 255 * step.ball.epsilon + 1e-3 and (model.predict(saved).is_defective != label) == bool(by)
    rows = list(made.rows(steps))
    for aim in ("hide a defect", "raise a false alarm"):
        curve = [row["accuracy"] for row in rows if row["aim"] == aim]
        assert curve == sorted(curve, reverse=True) and curve[0] > curve[-1] == 0
    assert np.mean([row["accuracy_under_noise"] - row["accuracy"] for row in rows[-2:-1]]) >= 0.5


def test_a_masked_gradient_sets_off_the_warnings_and_falls_to_bpda(cascade):
    settings = {"defence__preprocess": "defences:to_8_bits", "adversarial__steps": 25}
    masked, adapted = (cascade(2, adversarial__attacks=name, **settings) for name in ("apgd", "bpda"))
    (plain,), (through,) = (made.run("linf", [32 / 255]) for made in (masked, adapted))
    masked.check(plain)
    assert "apgd" not in plain.by and "" in plain.by and "" not in through.by
    assert "gradient is zero" in str(masked.warnings) and "unbounded attack failed" in str(masked.warnings)
    honest = cascade(2, adversarial__attacks="momentum", adversarial__steps=25)
    honest.check(honest.run("linf", [32 / 255])[0])
    assert not honest.warnings


def test_explanations_add_up_and_an_unshifted_image_is_perfectly_stable(cascade):
    made = cascade(2)
    subject, image = made.subject, made.examples.images[made.examples.labels.argmax()]
    baseline = explanations.baseline_for(subject, image)
    assert subject.model.predict(baseline).score < subject.threshold < subject.model.predict(image).score
    for method in ("anomaly_map", "grad_cam", "integrated_gradients"):
        first, again = (explanations.explain(subject, shifted(image, "fog", 0), method, 1, baseline) for _ in range(2))
        assert explanations.similarity(first.heat, again.heat) == pytest.approx({"ssim": 1, "cosine": 1})
    assert first.error <= 0.05 and explanations.similarity(first.heat, first.heat[::-1, ::-1])["cosine"] < 0.7
    with torch.no_grad():
        smooth = float(subject.explained(as_tensor([image]), 1))
    assert smooth == pytest.approx(subject.model.predict(image).score, rel=1e-3)
    assert explanations.share_on(np.array([[2.0, 4, 1]]), np.array([[False, True, False]])) == 0.75


def test_integrated_gradients_refines_its_sum_without_repeating_a_step():
    seen = []

    def explained(x, _):
        seen.extend(x.detach()[:, 0, 0, 0].tolist() * x.requires_grad)
        return x.flatten(1).pow(9).sum(1)

    config = load_audit_config("detector", None, {})
    subject = SimpleNamespace(explained=explained, config=config, batch_size=1)
    found = explanations._integrated_gradients(subject, torch.ones(1, 1, 2, 2), torch.zeros(1, 1, 2, 2), 1)
    steps = np.arange(1, 129) / 128  # the error is about 4.5 over the number of steps
    assert sorted(seen) == pytest.approx(steps) and found.heat == pytest.approx(np.mean(9 * steps**8), rel=1e-5)


def test_the_estimate_brackets_the_work_that_an_audit_does(plant_run, tmp_path, monkeypatch, caplog):
    settings = {"shifts.names": "fog", "shifts.severities": 1, "adversarial.images": 2, "adversarial.steps": 2}
    settings |= {"adversarial.attacks": "momentum", "explanations.images": 1, "explanations.max_steps": 4}
    source, work = name_sources([str(plant_run / "out/default/sites/a")], [], []), []
    audit = open_audit(source, None, load_audit_config("detector", None, settings), "cpu", tmp_path, True)
    with caplog.at_level("INFO", "fedrobust"):
        duration.announce(audit, SHARED_PARTS)
    (subject,), (least, most, borrowed) = audit.subjects, duration.gradients(audit, SHARED_PARTS)
    forward, predict = subject._forward, subject._predict
    monkeypatch.setattr(subject, "_forward", lambda x: work.append(1 if x.requires_grad else 0.5) or forward(x))
    monkeypatch.setattr(subject, "_predict", lambda picture: work.append(0.5) or predict(picture))
    for part in SHARED_PARTS.values():
        part(audit)
    assert least < sum(work) < 2 * most and not borrowed and "This audit will take about" in caplog.text


def test_good_and_defective_parts_weigh_equally():
    said = Decisions(np.array([0, 0, 0, 1, 0]), np.zeros(5))
    assert (
        handled_by_detector(said, np.array([0, 0, 0, 0, 1])) == (3 / 4 + 0) / 2
        and handled_by_detector(said, None) == 0.2
    )


def test_rounding_an_l2_change_never_leaves_the_ball_and_keeps_most_of_it():
    torch.manual_seed(0)
    clean, ball = torch.randint(20, 230, (3, 3, 40, 40)) / 255, Ball("l2", 0.05)
    sizes = ball.size(ball.in_whole_levels(clean, ball.random(clean)) - clean)
    assert sizes.max() <= 0.05 + 1e-6 and sizes.min() > 0.048


def test_models_get_short_names(tmp_path):
    for name in ("x/pooled/bottle", "x/robust/bottle"):
        (tmp_path / name).mkdir(parents=True)
    assert [s.name for s in name_sources([str(p) for p in sorted(tmp_path.glob("x/*/*"))], [], [])] == [
        "pooled",
        "robust",
    ]
    assert [s.name for s in name_sources(["m:f"], [tmp_path / "a.st", tmp_path / "b.st"], [])] == ["a", "b"]


def test_the_command_compares_models_and_its_figures_are_predicts(detector_audit, plant_run):
    rows = table(detector_audit / "shifts.csv")
    assert list(rows[0])[:4] == ["model", "shift", "severity", "image_auroc"]
    assert [(row["model"], row["severity"]) for row in rows] == [(m, s) for m in ("own", "<b>x") for s in "03"]
    model, scores = load_model(plant_run / "out/default/sites/a"), table(plant_run / "out/default/test_scores.csv")
    tests = [(np.array(Image.open(row["path"])), row["folder"] != "good") for row in scores if row["site"] == "a"]
    alarms = [
        [model.predict(shifted(image, "gaussian_blur", n)).is_defective for image, bad in tests if not bad]
        for n in (0, 3)
    ]
    assert float(rows[1]["false_alarm_rate"]) == np.mean(alarms[1]) > np.mean(alarms[0])
    assert float(rows[1]["false_alarm_rate_gap"]) == pytest.approx(np.mean(alarms[0]) - np.mean(alarms[1]))
    assert float(rows[1]["image_auroc_gap_share"]) == pytest.approx(
        1 - float(rows[1]["image_auroc"]) / float(rows[0]["image_auroc"])
    )
    shown = table(detector_audit / "tables/shifts_1.csv")[0]
    assert [name.split(",")[0] for name in shown if "share of the clean figure lost" in name] == ["image AUROC"]

    summary = table(detector_audit / "dar.csv")[0]
    kinds = [float(summary[kind]) for kind in ("clean", "corrupted", "adversarial", "novel", "unrecognisable")]
    assert float(summary["dar"]) == pytest.approx(np.mean(kinds)) and kinds[4] == 1
    assert kinds[1] == pytest.approx(1 - (float(rows[1]["false_alarm_rate"]) + float(rows[1]["escape_rate"])) / 2)
    assert (
        "transfer attacks come from a detector on dinov2_small"
        in json.loads((detector_audit / "audit.json").read_text())["notes"]
    )
    page = (detector_audit / "report.html").read_text()
    assert "&lt;b&gt;x" in page and "<b>" not in page and len(table(detector_audit / "explanations.csv")) == 2 * 2 * 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shift", "fgo"], "did you mean 'fog'"),
        (["--epsilons", "8"], "write 8 grey levels as 8/255"),
        (["--epsilons", "0.001"], "cannot change by less than 1/255"),
        (["--norm", "linf", "l2", "--epsilons", "1/255"], "give one --norm"),
        (["--set", "adversarial.attacks=autoattack"], "unknown attack 'autoattack'"),
        (["--set", "adversarial.attacks=bpda"], "bpda needs a defence section"),
        (["--set", "images=1"], "a good and a defective test image"),
    ],
)
def test_bad_settings_are_named(plant_run, tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        main(["audit", "detector", "--model", str(plant_run / "out/default"), "--output_dir", str(tmp_path), *flags])
