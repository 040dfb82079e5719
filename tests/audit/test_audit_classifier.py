import copy
import math

import defences
import numpy as np
import pytest
import torch
from helpers import table
from PIL import Image
from torch import nn

from fedrobust.audit.cascade import Cascade
from fedrobust.audit.classifier import norms
from fedrobust.audit.classifier.measures import ranking
from fedrobust.audit.classifier.sharpness import largest_tolerated, sharpness_measures
from fedrobust.audit.classifier.subject import CONFIDENCES, ClassifierSubject, dar_rules
from fedrobust.audit.classifier.uncertainty import calibration_error
from fedrobust.audit.parts import Audit, dar
from fedrobust.audit.settings import MeasureSettings, load_audit_config
from fedrobust.audit.subject import Decisions, Examples, as_tensor
from fedrobust.classifiers import recipes, resnet20
from fedrobust.classifiers.loading import load_classifier, read_tensors
from fedrobust.classifiers.networks import ARCHITECTURES
from fedrobust.cli import main
from fedrobust.report.audit_record import AuditRecord
from fedrobust.report.audit_views import views

IMAGES = list(np.random.default_rng(0).integers(90, 166, (24, 8, 8, 3), np.uint8))


def command(*words):
    main([str(word) for word in words])


def linear(classes=3, **changes):
    """A cascade on a linear model, and by norm the exact size of the smallest change that fools it on each image."""
    network = defences.linear()
    network[1].weight = nn.Parameter(network[1].weight[:classes])
    settings = {key.replace("__", "."): value for key, value in changes.items()}
    subject = ClassifierSubject("m", network, load_audit_config("classifier", None, settings), "cpu", (8, 8), [])
    logits, weights = network(as_tensor(IMAGES)).numpy(), network[1].weight.numpy()
    labels, each = logits.argmax(1), np.arange(len(IMAGES))
    gaps = logits[each, labels, None] - logits
    gaps[each, labels] = np.inf
    reach = {
        n: np.linalg.norm(weights[labels, None] - weights, dual, axis=2).clip(1e-9)
        for n, dual in (("linf", 1), ("l2", 2))
    }
    subject.notice_randomness(IMAGES[0])
    return Cascade(subject, Examples(IMAGES, labels, [None] * len(IMAGES))), {
        n: (gaps / r).min(1) for n, r in reach.items()
    }


@pytest.mark.parametrize(
    ("attack", "norm", "classes", "slack"),
    [
        *((name, norm, 2, 1.01) for norm in ("linf", "l2") for name in ("apgd", "momentum")),
        *((name, "linf", 2, 1.05) for name in ("fgsm", "bim", "pgd", "deepfool")),
        ("carlini_wagner", "l2", 2, 1.6),
        ("rays", "linf", 2, 1.3),
        ("square", "linf", 2, 1.5),
        ("autoattack", "linf", 2, 1.01),
        ("autoattack", "l2", 3, 1.01),
    ],
)
def test_attacks_find_a_linear_models_exact_distances(attack, norm, classes, slack):
    custom = {"adversarial__version": "custom", "adversarial__custom": ["apgd-dlr", "apgd-t", "fab-t"]}
    cascade, exact = linear(classes, adversarial__attacks=attack, adversarial__queries=3000, **custom)
    epsilon = float(np.median(exact[norm]))
    (step,) = cascade.run(norm, [epsilon])
    assert not any(step.by[exact[norm] > 1.001 * epsilon]) and set(step.by[exact[norm] < epsilon / slack]) == {attack}
    assert not cascade.warnings


@pytest.mark.parametrize(
    ("defence", "adapted", "warning"),
    [("quantise", "bpda", "gradient is zero"), ("blinding", "autoattack", "outputs are random")],
)
def test_a_defence_that_blinds_pgd_falls_to_the_adapted_attack(defence, adapted, warning):
    settings = {"defence__preprocess": f"defences:{defence}", "adversarial__version": "rand"}
    (plain, exact), (strong, _) = (linear(2, adversarial__attacks=name, **settings) for name in ("pgd", adapted))
    epsilon = 2 * float(np.median(exact["linf"]))
    (before,), (after,) = (cascade.run("linf", [epsilon]) for cascade in (plain, strong))
    plain.check(before)
    assert np.mean(before.by == "") > np.mean(after.by == "") + 0.25 and warning in str(plain.warnings)


def test_a_black_box_attack_that_beats_the_white_box_one_is_a_warning():
    cascade, exact = linear(2, adversarial__attacks=["square", "pgd"], defence__preprocess="defences:quantise")
    cascade.check(cascade.run("linf", [2 * float(np.median(exact["linf"]))])[0])
    assert "black-box attacks (square" in str(cascade.warnings)


def decisions(logits):
    return Decisions(np.argmax(logits, 1), np.array(logits, float))


def test_dar_by_hand():
    perfect = decisions([[1 + n / 50, 0] for n in range(200)])
    for accept in (0.95, 0.99):
        rules = dar_rules(perfect, np.zeros(200, int), accept)
        assert [rule(perfect, np.zeros(200, int)) for rule in rules.values()] == [accept] * 4
    # Only the four right answers set the threshold: three of them must pass, so it is 2.
    clean, labels = decisions([[1, 0], [2, 0], [3, 0], [4, 0], [0, 0.5], [0, 9]]), np.zeros(6, int)
    rule = dar_rules(clean, labels, 0.75)["logit"]
    assert rule(clean, labels) == 4 / 6 and rule(decisions([[1.9, 0], [0, 2], [5, 0]]), None) == 1 / 3
    logits = np.log([[1.0, 3]])
    expected = {"softmax": 0.75, "logit": math.log(3), "energy": math.log(4), "entropy": -2 * (3 / 16) ** 0.1}
    assert {name: score(logits)[0] for name, score in CONFIDENCES.items()} == pytest.approx(expected)
    assert CONFIDENCES["entropy"](np.zeros((1, 200)))[0] == pytest.approx(-100 * (0.005 * 0.995) ** 0.1)
    assert calibration_error(np.array([0.9, 0.9, 0.3]), np.array([True, False, True])) == pytest.approx((0.8 + 0.7) / 3)


def test_norms_by_hand():
    network = nn.Sequential(
        nn.Linear(2, 2, False), nn.BatchNorm1d(2, eps=1e-12), nn.ReLU(), nn.Linear(2, 2, False)
    ).eval()
    network[0].weight.data, network[3].weight.data = torch.tensor([[3.0, 0], [0, -4]]), torch.ones(2, 2)
    network[1].running_var.fill_(0.25)
    x, initial = torch.randn(5, 2), copy.deepcopy(network)
    initial[3].weight.data[0, 0] = 4
    # Folded, the layers are diag(6, -8) and all ones.
    found = norms.norm_measures(norms.folded(network, x), norms.folded(initial, x), x, margin=2, images=25)
    products = {"frobenius": 10 * 2, "spectral": 8 * 2, "trace": 14 * 2, "l1_inf": 8 * 2}
    assert {name: 10 ** found[f"log_product_{name}"] for name in products} == pytest.approx(products)
    assert [found[f"sum_{name}_over_margin"] for name in products] == pytest.approx([6, 5, 8, 5])
    assert (10 ** found["log_path_norm"], found["distance_from_initialisation"]) == pytest.approx((math.sqrt(200), 3))
    bounds = {"l1_inf": 16 * 4, "frobenius": 20 * 4, "spectral_l21": 16 * 1.5, "spectral_frobenius": 16 * 1.5}
    assert {name: 10 ** found[f"log_bound_{name}"] * 2 * 5 for name in bounds} == pytest.approx(bounds)
    assert math.isnan(norms.norm_measures(network, None, x, -1, 25)["log_product_trace_over_margin"])


def test_folding_keeps_the_function_and_the_spectral_norm_is_the_svds():
    torch.manual_seed(0)
    network, x = resnet20(), torch.rand(4, 3, 8, 8)
    network(x)
    plain = norms.folded(network, x)
    assert not any(isinstance(m, nn.BatchNorm2d) for m in plain.modules()) and len(norms.matrices(plain)) == 20
    torch.testing.assert_close(plain(x), network.eval()(x), atol=1e-4, rtol=1e-4)
    largest = [np.linalg.svd(w.numpy(), compute_uv=False)[0] for w in norms.matrices(plain)]
    assert norms.norm_measures(plain, None, x, 1, 1)["sum_spectral"] == pytest.approx(sum(largest))
    assert norms.path_norm(plain, x) == pytest.approx(norms.path_norm(network, x), rel=1e-4)


def test_sharpness_against_a_closed_form():
    """Logits (w0, w1) = (1, 0) on every input: noise s flips them with chance Phi(-1 / (s sqrt 2)), and the
    worst at 0.5."""
    network = nn.Linear(1, 2, False).requires_grad_(False)
    network.weight.data = torch.tensor([[1.0], [0]])
    found = sharpness_measures(
        network, None, torch.ones(4, 1), torch.zeros(4, dtype=int), MeasureSettings(draws=600), 0
    )
    assert found["pac_bayes_noise"] == pytest.approx(1 / (1.2816 * math.sqrt(2)), rel=0.15)
    assert (found["worst_case_noise"], found["worst_case_magnitude_noise"]) == pytest.approx((0.5, 1), rel=0.02)
    assert math.isnan(largest_tolerated(lambda size: 0, 10))


def test_each_ranking_is_titled_by_its_own_gap():
    gaps = {f"{name} accuracy": range(5) for name in ("performance_gap", "proportional_performance", "train_val_gap")}
    rows = list(ranking({"margin": range(5)}, gaps))
    record = AuditRecord.model_construct(models=[], tables={"ranking": rows}, columns={"ranking": list(rows[0])})
    shifted, share, trained, _ = (view.title for view in views(record)["ranking"])
    assert "clean less shifted" in shifted and "Share" in share
    assert "training less test" in trained and "shifted" not in trained


def test_the_ranking_is_by_kendalls_tau():
    rng = np.random.default_rng(0)
    gap, other = rng.integers(0, 9, (2, 15)).astype(float)
    best, worst = ranking({"other": other, "mirror": -gap, "unknown": [math.nan] * 15}, {"gap": gap})
    assert (best["measure"], best["tau"]) == ("mirror", -1) and worst["tau_low"] < 0 < worst["tau_high"]
    (few,) = ranking({"same": range(5)}, {"gap": range(5)})
    assert few["tau"] == pytest.approx(1) and few["tau_low"] < 0 and few["p_value"] == pytest.approx(2 / 120)
    rows = [row for _ in range(300) for row in ranking({"m": rng.random(15)}, {"gap": rng.random(15)})]
    assert 0.92 < np.mean([row["tau_low"] < 0 < row["tau_high"] for row in rows]) < 0.99


def test_the_dar_takes_fully_pushed_images_and_no_unshifted_ones():
    cascade, exact = linear(
        2, adversarial__attacks="momentum", adversarial__norms="linf", adversarial__linf=0.2, shifts__severities=0
    )
    audit = Audit(cascade.subject.config, [cascade.subject], cascade.examples, [], None, carry_over=False)
    assert exact["linf"].max() < 0.1
    assert {(row["adversarial"], row["corrupted"]) for row in dar(audit)["dar"]} == {(0, None)}
    (step,) = audit.curve(cascade.subject, "linf", only_largest=True)
    assert np.abs(np.array(step.images) - np.array(IMAGES) / 255).mean() > 0.19 and "'corrupted'" in str(audit.notes)


def test_a_rarely_random_model_is_noticed_and_votes_only_under_attack():
    cascade, _ = linear(2, defence__preprocess="defences:sometimes")
    subject, labels = cascade.subject, np.tile(cascade.examples.labels, 20)
    once, voted = (
        np.mean([subject.decide([image], vote).labels[0] for image in IMAGES * 20] == labels) for vote in (False, True)
    )
    assert subject.draws == 9 and 0.8 < once < 0.9 and voted > 0.98


def test_norms_are_not_given_for_layers_that_they_do_not_cover():
    assert norms.foreign_layers(nn.TransformerEncoderLayer(4, 1, 4)) == ["LayerNorm", "MultiheadAttention"]
    assert norms.foreign_layers(resnet20()) == []


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Three classes of stripes, as class folders."""
    root, rng = tmp_path_factory.mktemp("classes"), np.random.default_rng(0)
    stripes = np.indices((16, 16)) // 2 % 2
    for name, pattern in (("across", stripes[0]), ("down", stripes[1]), ("=plain", 0.5 + 0 * stripes[0])):
        (root / name).mkdir()
        for n in range(16):
            values = 80 + 90 * pattern[..., None] + rng.normal(0, 25, (16, 16, 3))
            Image.fromarray(values.clip(0, 255).astype(np.uint8)).save(root / name / f"{n}.png")
    return root


def train(folders, out, *flags):
    command("train", "--data", folders, "--output_dir", out, "--width", 4, "--batch_size", 16, "--epochs", 6, *flags)


def test_an_interrupted_training_resumes_to_the_same_weights(folders, tmp_path, monkeypatch):
    train(folders, tmp_path / "whole", "--architecture", "convnet")
    baseline, steps = recipes.RECIPES["baseline"], []
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setitem(recipes.RECIPES, "baseline", lambda *a: steps.append(1 / (10 - len(steps))) or baseline(*a))
        train(folders, tmp_path / "broken", "--architecture", "convnet")
    monkeypatch.setitem(recipes.RECIPES, "baseline", lambda *a: steps.append(0) or baseline(*a))
    train(folders, tmp_path / "broken", "--architecture", "convnet")
    whole, resumed = (read_tensors(tmp_path / name / "weights.safetensors") for name in ("whole", "broken"))
    assert len(steps) == 10 + 3 * 3 and all(torch.equal(whole[name], resumed[name]) for name in whole)
    with pytest.raises(SystemExit, match="other settings or data"):
        train(folders, tmp_path / "whole", "--architecture", "mlp")


@pytest.mark.slow
def test_every_recipe_and_architecture_learns_and_is_audited(folders, tmp_path):
    for recipe, architecture in zip(recipes.RECIPES, [*ARCHITECTURES, "convnet"][::-1], strict=True):
        train(folders, tmp_path / recipe, "--recipe", recipe, "--architecture", architecture, "--epochs", 12)
    settings = ["adversarial.attacks=pgd", "adversarial.images=6", "explanations.images=1", "measures.bisections=5"]
    settings += [
        "shifts.images=12",
        "uncertainty.epsilon=8/255",
        "adversarial.steps=3",
        "measures.draws=1",
        "measures.steps=2",
    ]
    flags = ["--data", folders, "--train_data", folders, "--shift", "contrast", "--severity", 5, "--epsilons", 0.1]
    out = tmp_path / "audit"
    command(
        "audit",
        "classifier",
        "--model",
        *(tmp_path / r for r in recipes.RECIPES),
        *flags,
        "--output_dir",
        out,
        "--set",
        *settings,
    )
    assert min(float(row["accuracy"]) for row in table(out / "clean.csv")) > 0.6
    names = ("ood_performance", "performance_gap", "proportional_performance")
    (clean, shifted, *_), (gap, *_), (share, *_) = (table(out / f"{name}.csv") for name in names)
    for key in ("accuracy", "f1", "log_loss"):
        assert float(gap[key]) == pytest.approx(float(clean[key]) - float(shifted[key]))
        assert float(share[key]) == pytest.approx(float(gap[key]) / float(clean[key]))
    assert {float(row["accuracy"]) for row in table(out / "train_val_gap.csv")} == {0}
    assert all(float(row["distance_from_initialisation"]) > 0 for row in table(out / "norms.csv"))
    assert len(table(out / "sharpness.csv")) == 5 and table(out / "ranking.csv") and len(table(out / "dar.csv")) == 20
    none, over, under = (float(row["mean_confidence"]) for row in table(out / "uncertainty.csv")[:3])
    assert under < none < over and all(
        float(row["completeness_error"] or 0) <= 0.05 for row in table(out / "explanations.csv")
    )
    assert "regmixup has no grad_cam" in (out / "report.md").read_text()


def test_a_timm_model_loads_with_its_own_normalisation_and_a_new_head(weights, tmp_path):
    from safetensors.torch import save_file

    tensors = read_tensors(weights)
    save_file(tensors | {"fc.weight": tensors["fc.weight"][:3], "fc.bias": tensors["fc.bias"][:3]}, tmp_path / "w")
    whole, cut, x = load_classifier("resnet18"), load_classifier("resnet18", tmp_path / "w"), torch.rand(1, 3, 32, 32)
    torch.testing.assert_close(cut.network.eval()(x), whole.network.eval()(x)[:, :3])
    assert whole.size == (224, 224)


@pytest.mark.parametrize(
    ("model", "arrays", "message"),
    [
        ("defences:linear", {"labels": [0, 7]}, "has the label 7, but defences:linear has 3 classes"),
        ("defences:linear", {"labels": [0.5, 1]}, "labels must be a whole number"),
        ("defences:linear", {"images": np.zeros((2, 9, 9, 3), np.uint8)}, "gives no logits for RGB images of 9 x 9"),
        ("defences:linear", {"images": np.zeros((2, 3, 8, 8), np.uint8)}, r"d\.npz: image 0: a frame must be"),
        ("defences:linear", {"labels": np.array([print, 1], object)}, "pickle"),
        ("resnet81", {}, "no timm model"),
        ("fedrobust.classifiers:resnet20", {}, "needs its weights"),
    ],
)
def test_bad_input_is_named(tmp_path, model, arrays, message):
    np.savez(tmp_path / "d.npz", **{"images": IMAGES[:2], "labels": [0, 1]} | arrays)
    with pytest.raises(SystemExit, match=message):
        command("audit", "classifier", "--model", model, "--data", tmp_path / "d.npz", "--output_dir", tmp_path / "o")


@pytest.mark.slow
def test_resnet_20_has_its_known_accuracy_and_none_under_autoattack(shared, tmp_path):
    flags = ["--weights", shared / "data/cifar/resnet20.safetensors", "--data", shared / "data/cifar/cifar10_test.npz"]
    flags += ["--parts", "adversarial", "--norm", "linf", "--epsilons", 0, "8/255", "--set", "adversarial.images=10"]
    command("audit", "classifier", "--model", "fedrobust.classifiers:resnet20", *flags, "--output_dir", tmp_path)
    assert table(tmp_path / "clean.csv")[0]["accuracy"] == "0.902"
    before, after = table(tmp_path / "adversarial.csv")
    assert float(before["accuracy"]) >= 0.7 and (after["norm"], after["accuracy"]) == ("linf", "0.0")
