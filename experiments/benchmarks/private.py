"""What privacy leaves of the federation's gain, on ball screws, juice bottles, commutators and ELPV.

The sites and tests are those of head.py, whose output folder this can share. The last site has no defect, and the
others share them equally. docs/results.md has the figures. Noise has no seed, so another run gives other figures.
"""

import argparse
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product
from pathlib import Path

import head
import numpy as np
import pandas as pd
from lessons import interval
from matplotlib.figure import Figure
from misfiled import Item

from fedrobust.config.files import load_config
from fedrobust.core.files import write_json
from fedrobust.core.progress import silently
from fedrobust.data import elpv
from fedrobust.data.images import Photo
from fedrobust.data.layout import Sample
from fedrobust.evaluation.metrics import auroc
from fedrobust.fairness import compute_all_metrics
from fedrobust.features.cache import ArrayCache
from fedrobust.federation.opening import site_of
from fedrobust.federation.site import Site
from fedrobust.methods import Sums
from fedrobust.methods.head.fitting import Guests
from fedrobust.methods.head.model import BankWithHead
from fedrobust.methods.head.network import FOLDS, HIDDEN, Heads, image_logits
from fedrobust.methods.lessons.shared import NO_LESSONS
from fedrobust.planning.assignment import make_plan
from fedrobust.planning.combinations import check_method
from fedrobust.planning.plan import Plan, Schedule, SitePlan
from fedrobust.planning.privacy import check_guarantee
from fedrobust.privacy.gaussian import exact_multiplier
from fedrobust.results.figures import error_rates

DEFECTS = 35
COUNTS = (10, 20, 35, 60, 90, 160, 320, 420)
EPSILONS = (1, 2, 5, 10)
NOISES = {"shared": "noise once", "site": "noise at each site"}
DRAWS = 3  # of the noise, for each seed, where no federation is run
LIARS, DEFECTS_UNDER_LIARS = 2, 140
NO_NOISE = {"model.detector": "private_lesson"}
ATTACKS = ("none", "sign_flip", "scaling", "reverse_lesson", "plant_only")
RULES = {
    "fedavg": {"aggregation.strategy": "fedavg"},
    "fedavg with z-scores": {"aggregation.strategy": "fedavg", "aggregation.client_scoring": "zscore"},
    "robust": {},
}


def private(epsilon: float, noise: str) -> dict:
    return {"differential_privacy.epsilon": epsilon, "differential_privacy.noise": noise}


@cache
def plan_with_no_defect(data: str, seed: int) -> Plan:
    settings, category = head.category_of(data, seed, "")
    plan = make_plan(load_config("recommended", settings), category)
    return head.arranged(plan, data, head.Variant(arms=("centralized",), defects=0))  # that arm keeps the masks


@cache
def untested_defects(data: str, seed: int) -> list[Photo]:
    """All that share no group with a test image, in a seeded order."""
    rng = np.random.default_rng(seed)
    if data == "elpv":
        tested = {sample.photo.group for site in plan_with_no_defect(data, seed).sites for sample in site.test}
        cells = [cell for cell in elpv.cells() if cell.tuning or ARGUMENTS.part == "final"]
        items = [
            Item(cells[at].path, str(cells[at].module), cells[at].label == "NG") for at in rng.permutation(len(cells))
        ]
    else:
        items, tested = head.shuffled(data, rng)
    chosen = [item for item in items if item.defective and item.group not in tested]
    return [replace(Photo.checked(item.path), group=item.group) for item in chosen]


def plan_of(data: str, seed: int, settings: dict, defects: int = DEFECTS, liars: int = 0) -> Plan:
    """Liars hold further defects, as far as the set has any, and are not counted."""
    plan = plan_with_no_defect(data, seed)
    config = load_config("recommended", head.category_of(data, seed, "")[0] | settings)
    photos = untested_defects(data, seed)
    teachers = len(plan.sites) - 1
    sites = [replace(site, teaching=photos[site.number : defects : teachers]) for site in plan.sites[:-1]]
    for number in range(liars):
        held = [Sample(photo, "NG", None) for site in sites[:liars] for photo in site.teaching]
        sites[number] = replace(sites[number], defects=held)
    schedule = Schedule.of(config, list(range(len(plan.sites))))
    plan = replace(plan, config=config, sites=[*sites, plan.sites[-1]], schedule=schedule, attackers=list(range(liars)))
    check_method(config)
    check_guarantee(plan)
    return plan


def results(table: str, measure: Callable[[str, int], Iterator[dict]], sets: Sequence[str] = head.SETS) -> pd.DataFrame:
    rows = []
    for data, seed in product([data for data in sets if data in ARGUMENTS.sets], range(ARGUMENTS.seeds)):
        path = ARGUMENTS.output_dir / "private" / f"{table} {data} {ARGUMENTS.part} {seed}.json"
        if not path.exists():
            with silently():
                write_json(path, {"rows": list(measure(data, seed))})
        rows += [{"set": data, "seed": seed} | row for row in json.loads(path.read_text())["rows"]]
    return pd.DataFrame(rows)


def show(title: str, frame: pd.DataFrame, keys: list[str]) -> None:
    figures = [name for name in (*head.FIGURES.values(), "spro") if name in frame]
    by_seed = frame.groupby(["set", *keys, "seed"], sort=False)[figures].mean().astype(float)
    print(f"\n{title}\n{by_seed.groupby(['set', *keys], sort=False).agg(interval).to_string()}")
    over_sets = by_seed.groupby([*keys, "seed"], sort=False).mean()
    print(f"mean over the sets\n{over_sets.groupby(keys, sort=False).agg(interval).to_string()}")


# Whole federations, on Flower


def federated(plan: Plan, arms: tuple[str, ...] = ("federated",)) -> Iterator[dict]:
    assessment, outcome = head.assess_plan(plan, arms)
    flagged = outcome.coordinator.roster.flagged.keys()
    for site in assessment.sites:
        for arm, figures in assessment.measured[site.number].items():
            row = {name: figures[key] for key, name in head.FIGURES.items()} | {"spro": figures["auc_spro"]["0.3"]}
            row |= {
                "liars flagged": len(flagged & set(plan.attackers)),
                "honest flagged": len(flagged - set(plan.attackers)),
            }
            yield {"site": site.name, "own defects": len(site.teaching), "arm": arm} | row


def main() -> None:
    def measure(data: str, seed: int) -> Iterator[dict]:
        for row in federated(plan_of(data, seed, NO_NOISE), ("local", "federated")):
            yield row | {"variant": "alone" if row["arm"] == "local" else "no noise"}
        variants = {name: private(5, noise) for noise, name in NOISES.items()} | {"the trained head": {}}
        for name, settings in variants.items():
            yield from (row | {"variant": name} for row in federated(plan_of(data, seed, settings)))

    frame = results("main", measure)
    has_none = frame["own defects"] == 0
    show("the site with no defect", frame[has_none], ["variant"])
    show("the sites with defects", frame[~has_none], ["variant"])
    escapes = frame[has_none].groupby(["variant", "seed"], sort=False)["escapes at 5%"].mean()
    print(f"fewer escapes than alone\n{(escapes['alone'] - escapes).groupby('variant').agg(interval).to_string()}")
    sites = frame.groupby(["variant", "set", "seed"], sort=False).auroc
    indices = pd.DataFrame({"variant": key[0]} | vars(compute_all_metrics(dict(aurocs))) for key, aurocs in sites)
    shown = ["jains_index", "performance_gap", "worst_case", "coefficient_of_variation"]
    print(f"fairness of the sites' AUROC\n{indices.groupby('variant', sort=False)[shown].mean().round(4).to_string()}")


def liars() -> None:
    def only_the_last(plan: Plan) -> Plan:
        last = plan.sites[-1]
        untested = [replace(site, test=[]) for site in plan.sites[:-1]]
        return replace(plan, sites=[*untested, replace(last, test=[replace(s, truth=None) for s in last.test])])

    def measure(data: str, seed: int) -> Iterator[dict]:
        in_the_sum = private(5, "shared") | {"differential_privacy.colluders": LIARS}
        cases = [(rule, attack, private(5, "site") | RULES[rule]) for rule, attack in product(RULES, ATTACKS)]
        cases += [("a secure sum", attack, in_the_sum) for attack in ("none", "sign_flip", "scaling", "plant_only")]
        for rule, attack, settings in cases:
            attacking = settings | {"attack.type": attack, "aggregation.num_byzantine": LIARS}
            plan = plan_of(data, seed, attacking, DEFECTS_UNDER_LIARS, LIARS if attack != "none" else 0)
            arms = ("local", "federated") if (rule, attack) == ("fedavg", "none") else ("federated",)
            for row in federated(only_the_last(plan), arms):
                yield row | {"rule": "alone" if row["arm"] == "local" else rule, "attack": attack}

    frame = results("liars", measure, ("ball_screw", "elpv"))
    show("two liars", frame, ["rule", "attack"])
    print(frame[frame.rule == "fedavg with z-scores"].groupby("attack")[["liars flagged", "honest flagged"]].mean())


# Many releases, each read by the same sites


@dataclass(frozen=True)
class Receiver:
    """A site that scores its test with each release, but searches its bank and asks its own heads only once."""

    site: Site
    test: list[Sample]

    @classmethod
    def of(cls, plan: Plan, planned: SitePlan) -> "Receiver":
        return cls(site_of(plan, planned, plan.open_store(ArrayCache(ARGUMENTS.output_dir / "cache"))), planned.test)

    @cached_property
    def alone(self) -> BankWithHead:
        return self.site.method.personalize(None, self.site.images)

    @cached_property
    def patches(self) -> np.ndarray:
        return np.array(list(self.site.store.patches([sample.photo for sample in self.test])))

    @cached_property
    def _parts(self) -> list[np.ndarray]:
        return [self.site.images.scoring.grids(part, [s.photo for s in self.test]) for part in self.alone.parts]

    def figures(self, model: BankWithHead, by_guests: np.ndarray | None = None) -> dict:
        """`by_guests` `[test, FOLDS, patches]` are the logits of its second team. By default that is a linear one."""
        packed, logits = self._parts
        if len(model.votes) > 1:
            if by_guests is None:
                linear = slice(FOLDS * HIDDEN, None, HIDDEN)
                by_guests = (self.patches @ model.heads.first[:, linear] + model.heads.biases[linear]).transpose(
                    0, 2, 1
                )
            logits = np.concatenate([logits, by_guests], 1)
        scores = model.from_parts([packed, logits]).max((1, 2))
        is_defective = np.array([sample.defective for sample in self.test])
        rates = error_rates(scores.tolist(), self.test, 1.0, 0.05)
        found = {name: rates[key] for key, name in head.FIGURES.items() if key in rates}
        return found | {"auroc": auroc(scores[~is_defective], scores[is_defective])}

    def reading(self, shared: object) -> dict:
        return self.figures(self.site.method.personalize(shared, self.site.images))


def releases(plan: Plan, receiver: Receiver, epsilons: Sequence[float]) -> Iterator[tuple[dict, object]]:
    """What the coordinator would publish with no noise, and for some draws of each kind of noise."""
    method = receiver.site.method
    (round,) = method.rounds
    exact = np.array([method.private_sum(round, None, receiver.site.images, site.teaching) for site in plan.sites])
    numbers = [site.number for site in plan.sites]
    yield {"noise": "none", "epsilon": 0}, method.aggregate(round, None, Sums(exact, numbers))
    for noise, epsilon, _ in product(NOISES, epsilons, range(DRAWS)):
        guarantee = load_config("recommended", private(epsilon, noise)).guarantee(len(numbers))
        sums = Sums(guarantee.with_noise(exact, 1), numbers, guarantee.site_std(1, exact.shape[1]))
        if guarantee.shared:
            sums = Sums(sums.total[None], numbers, sums.noise_std * len(numbers) ** 0.5)
        yield {"noise": noise, "epsilon": epsilon}, method.aggregate(round, None, sums)


def plot(frame: pd.DataFrame, path: Path) -> None:
    sets = list(dict.fromkeys(frame.set))
    figure = Figure(figsize=(2.9 * len(sets) + 1.5, 5.6), layout="constrained")
    panels = figure.subplots(len(NOISES), len(sets), sharex="col", sharey=True, squeeze=False)
    for (row, noise), (column, data) in product(enumerate(NOISES), enumerate(sets)):
        axes = panels[row, column]
        escapes = 100 * frame[frame.set == data].groupby(["noise", "epsilon", "defects"])["escapes at 5%"].mean()
        for epsilon, marker in zip(EPSILONS, "v^os", strict=True):
            axes.plot(escapes[noise, epsilon], marker=marker, ms=4, label=f"ε = {epsilon}")
        axes.plot(escapes["none", 0], color="black", label="no noise")
        axes.axhline(escapes["alone", 0].mean(), color="grey", ls="--", label="alone")
        axes.set(xscale="log", title=f"{data.replace('_', ' ').replace('elpv', 'ELPV')}, {NOISES[noise]}", ylim=(0, 65))
        axes.title.set_fontsize(10)
        counts = escapes["none", 0].index
        axes.set_xticks(counts, [str(count) if count != 420 else "" for count in counts])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.supxlabel("defects in the federation")
    figure.supylabel("escapes at 5% false alarms, %")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=100)


def curve() -> None:
    def measure(data: str, seed: int) -> Iterator[dict]:
        plan = plan_of(data, seed, NO_NOISE)
        receiver = Receiver.of(plan, plan.sites[-1])
        yield {"noise": "alone", "epsilon": 0, "defects": 0} | receiver.figures(receiver.alone)
        fewest = min(len(untested_defects(data, each)) for each in range(ARGUMENTS.seeds))
        for count in (count for count in COUNTS if count <= fewest):
            for labels, shared in releases(plan_of(data, seed, NO_NOISE, count), receiver, EPSILONS):
                yield labels | {"defects": count} | receiver.reading(shared)

    frame = results("curve", measure)
    print(frame.pivot_table("escapes at 5%", ["set", "noise", "epsilon"], "defects", sort=False).round(3).to_string())
    plot(frame, ARGUMENTS.output_dir / "private.png")


def harm() -> None:
    def measure(data: str, seed: int) -> Iterator[dict]:
        plan = plan_of(data, seed, NO_NOISE)
        for planned in (site for site in plan.sites if site.test):
            receiver = Receiver.of(plan, planned)
            alone = receiver.figures(receiver.alone)["auroc"]
            for labels, shared in releases(plan, receiver, (0.1, *EPSILONS, 100)):
                yield labels | {"site": planned.name, "gain": receiver.reading(shared)["auroc"] - alone}

    gains = results("harm", measure).pivot_table("gain", ["noise", "epsilon"], ["set", "site"], sort=False)
    print(f"\nAUROC less that of going alone, for each measured site\n{gains.round(3).to_string()}")


# The other way that was tried


def trained_privately(
    good: np.ndarray, defective: np.ndarray, steps: int, rate: float, noise: float, seed: int
) -> Callable:
    """A head by DP-SGD, with the noise added once. Its input is each patch less its photo's mean.

    Every photo is in every step. Returns what it makes of `[photos, patches, d]`.
    """
    import torch
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    def inputs(patches: np.ndarray) -> torch.Tensor:
        return torch.nn.functional.normalize(torch.tensor(patches - patches.mean(1, keepdims=True)), dim=2) * 10

    torch.manual_seed(seed)
    network = torch.nn.Sequential(torch.nn.Linear(good.shape[2], HIDDEN), torch.nn.GELU(), torch.nn.Linear(HIDDEN, 1))
    sampled = GradSampleModule(network)
    photos = inputs(np.concatenate([good, defective]))
    labels = (torch.arange(len(photos)) >= len(good)).float()
    optimizer = DPOptimizer(
        torch.optim.SGD(network.parameters(), rate),
        noise_multiplier=noise,
        max_grad_norm=1,
        expected_batch_size=len(photos),
    )
    for _ in range(steps):
        optimizer.zero_grad()
        logits = sampled(photos)[..., 0].topk(3).values.mean(1)
        torch.nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
        optimizer.step()
    return torch.no_grad()(lambda patches: network.eval()(inputs(patches))[..., 0].numpy())


def dp_sgd() -> None:
    def measure(data: str, seed: int) -> Iterator[dict]:
        plan = plan_of(data, seed, NO_NOISE)
        receiver = Receiver.of(plan, plan.sites[-1])
        images = receiver.site.images
        defects = [photo for site in plan.sites for photo in site.teaching]
        others = list({photo.sha256: photo for site in plan.sites[:-1] for photo in site.photos[:12]}.values())
        training = receiver.site.method._training(images)
        good, defective, own = (
            np.array(list(images.store.patches(photos)))
            for photos in (others[:DEFECTS], defects, training.measured.measured_photos)
        )
        no_heads = Heads.linear(np.zeros((FOLDS, good.shape[2]), np.float32), np.zeros(good.shape[2], np.float32))
        yield {"variant": "alone"} | receiver.figures(receiver.alone)
        for (steps, rate), is_private in product(((5, 3), (20, 1), (20, 3), (20, 10)), (True, False)):
            noise = is_private * exact_multiplier(5, 1e-5) * steps**0.5
            logits_of = trained_privately(good, defective, steps, rate, noise, seed)
            learner = replace(training.learner(NO_LESSONS), guests=Guests(no_heads, image_logits(logits_of(own)), 1))
            by_guests = np.repeat(logits_of(receiver.patches)[:, None], FOLDS, 1)
            yield {
                "variant": f"{steps} steps at {rate}, {'epsilon 5' if is_private else 'no noise'}"
            } | receiver.figures(learner.learn(NO_LESSONS).model, by_guests)

    show("DP-SGD on a head", results("dp_sgd", measure), ["variant"])


if __name__ == "__main__":
    tables = {table.__name__: table for table in (main, curve, harm, liars, dp_sgd)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=tables)
    parser.add_argument("--data_root", type=Path, required=True, help="holds the sets other than ELPV")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--sets", nargs="+", default=head.SETS)
    parser.add_argument("--part", choices=["final", "tuning"], default="final")
    parser.add_argument("--seeds", type=int, default=5)
    ARGUMENTS = head.ARGUMENTS = parser.parse_args()
    for table in ARGUMENTS.tables:
        tables[table]()
