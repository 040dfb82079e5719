"""The report's opening sentences, each computed from the results."""

from dataclasses import dataclass, replace

import numpy as np

from fedrobust.report.groups import ESCAPES, FALSE_ALARMS, Dataset, Group, Metric
from fedrobust.report.statistics import compare, half_width

LOSS = 0.02


@dataclass(frozen=True)
class Limits:
    """What a setting must meet to be recommended."""

    max_epsilon: float = np.inf
    attackers: int = 0

    def __str__(self) -> str:
        privacy = "no limit on epsilon" if np.isinf(self.max_epsilon) else f"epsilon at most {self.max_epsilon:g}"
        return f"{privacy} and {self.attackers or 'no'} attacker{'s' if self.attackers != 1 else ''} to withstand"


def _mistakes(group: Group, arm: str = "federated") -> str:
    """At the model's own threshold. No score is given without them."""
    rates = {rate.name: group.mean(rate, arm) for rate in (ESCAPES, FALSE_ALARMS)}
    known = [f"{value:.0%} {name}" for name, value in rates.items() if not np.isnan(value)]
    return f"with {' and '.join(known) or 'no threshold'}"


def _scored(group: Group, metric: Metric, arm: str = "federated", aside: object = "") -> str:
    return f"{group.mean(metric, arm):.3f}{f' ({aside})' if aside else ''}, {_mistakes(group, arm)}"


def _federating(dataset: Dataset, metric: Metric) -> str:
    group = dataset.reference
    gain = compare(group, group, metric, ("federated", "local"))
    verdict = "No clear gain" if not gain.clear else "Yes" if gain.value > 0 else "No"
    setting = group.method + (f" under {group.threat}" if group.attacked else "")
    sentence = (
        f"{verdict}: {setting} scores {_scored(group, metric, aside=gain.against('going alone'))}. Sites alone score "
        f"{_scored(group, metric, 'local')}. All images pooled score {_scored(group, metric, 'centralized')}."
    )
    left_out = [site for site in group.honest_sites if site not in group.sites]
    if left_out:
        names = ", ".join(group.cells[0].summary["clients"][site]["name"] for site in left_out[:10])
        sentence += f" These means leave out the sites that attack in other settings: {names}."
    return sentence


def _privacy(dataset: Dataset, metric: Metric) -> str | None:
    private = sorted((g for g in dataset.clean if g.config.privacy), key=lambda g: (g.epsilon, -g.mean(metric)))
    if not private:
        return None
    sentences = []
    references = []
    whole = [g for g in private if g.config.differential_privacy.unit != "patch"] or private
    for group in {g.method: g for g in (whole[0], max(whole, key=lambda g: g.mean(metric)))}.values():
        plain = dataset.without_privacy(group)
        floor = compare(group, group, metric, ("federated", "floor"))
        cost = compare(group, plain, metric).against("the same model with no privacy") if plain else ""
        learned = "" if floor.clear and floor.value > 0 else ", not clearly above a detector with no training data"
        sentences.append(f"{group.method} scores {_scored(group, metric, aside=cost)}{learned}.")
        if plain:
            references.append(f"With no privacy, {plain.method} scores {_scored(plain, metric)}.")
        else:
            kind = group.config.detector
            references.append(f"The cost of privacy itself was not measured: add a run of {kind} with no privacy.")
    usual = dataset.reference
    if not usual.config.privacy and usual.config.detector != whole[0].config.detector:
        references.append(f"Another kind of model, {usual.method}, scores {_scored(usual, metric)}.")
    return " ".join([*sentences, *dict.fromkeys(references)])


def _lying(dataset: Dataset, metric: Metric) -> str | None:
    attacked = list(dict.fromkeys(group.method for group in dataset.groups if group.attacked))
    if not attacked:
        return None
    best, _ = _best(dataset, attacked, metric, np.inf)
    sentences: list[str] = []
    for method in dict.fromkeys(m for m in (dataset.reference.method, best.method) if m in attacked):
        worst = min((g for g in dataset.groups if g.method == method and g.attacked), key=lambda g: g.mean(metric))
        clean = dataset.find(method)
        change = compare(worst, clean, metric) if clean else ""
        role = f"The best worst case is that of {method}:" if sentences else f"At worst {method} scores"
        sentences.append(f"{role} {_scored(worst, metric, aside=change)}, under {worst.threat}.")
        most = max((g for g in dataset.groups if g.method == method and g.attacked), key=lambda g: g.mean(ESCAPES))
        if most.mean(ESCAPES) > worst.mean(ESCAPES):
            sentences.append(f"It passes most defects under {most.threat}, {_mistakes(most)}.")
    return " ".join([*sentences, f"Going alone scores {_scored(dataset.reference, metric, 'local')}."])


def losers(group: Group, metric: Metric) -> dict[str, float]:
    """Sites that do over 0.02 worse than alone, by more than the seeds' noise, with their loss."""
    sites = group.honest_sites
    changes = (group.by_site(metric, sites=sites) - group.by_site(metric, "local", sites)).T
    gains = -changes if metric == ESCAPES else changes
    names = [group.cells[0].summary["clients"][site]["name"] for site in sites]
    return {
        name: -gain.mean()
        for name, gain in zip(names, gains, strict=True)
        if gain.mean() < -LOSS and not gain.mean() + half_width(gain) >= 0
    }


def _losing(dataset: Dataset, metric: Metric) -> str | None:
    scopes = {"With no attack and no privacy": False, "With privacy": True}
    groups = {
        scope: [g for g in dataset.clean if bool(g.config.privacy) == private] for scope, private in scopes.items()
    }
    # A site can rank as well as alone and still pass more defects, if its threshold is set higher.
    return " ".join(
        _losses(scope, found, judged)
        for scope, found in groups.items()
        for judged in (metric, ESCAPES)
        if any(not np.isnan(group.mean(judged)) for group in found)
    )


def _losses(scope: str, groups: list[Group], metric: Metric) -> str:
    found = {group.method: lost for group in groups if (lost := losers(group, metric))}
    worse = f"over {LOSS} worse off than alone in {metric.name}"
    if not found:
        return f"{scope}, no site is clearly {worse}."
    method = max(found, key=lambda name: max(found[name].values()))
    worst = max(found[method], key=lambda name: found[method][name])
    group = next(g for g in groups if g.method == method)
    own = replace(group, sites=[n for n in group.honest_sites if group.cells[0].summary["clients"][n]["name"] == worst])
    return (
        f"{scope}, {len(found)} of {len(groups)} settings leave a site {worse}. "
        f"The most is {found[method][worst]:.3f}, for site {worst} under {method}, {_mistakes(own)}; alone it ends "
        f"{_mistakes(own, 'local')}."
    )


def _best(dataset: Dataset, methods: list[str], metric: Metric, attackers: float) -> tuple[Group, Group | None]:
    """The worst-case groups of the best method and of the runner-up.

    A method that was spared some seed or attack could win unfairly, so only those that met the same as the
    most widely tested one take part.
    """
    methods = [method for method in methods if dataset.seeds(method) == max(map(dataset.seeds, methods))]
    met = {m: {g.threat for g in dataset.groups if g.method == m and g.attackers <= attackers} for m in methods}
    tested = [method for method in methods if met[method] == max(met.values(), key=len)]
    worst = [group for method in tested if (group := dataset.worst(method, metric, attackers))]
    ranked = sorted(worst, key=lambda group: -group.mean(metric))
    return ranked[0], ranked[1] if len(ranked) > 1 else None


def _choice(dataset: Dataset, metric: Metric, limits: Limits) -> str:
    allowed = [group for group in dataset.groups if group.epsilon <= limits.max_epsilon]
    enough = [group.attackers for group in allowed if group.attackers >= limits.attackers]
    if not enough:
        return f"With {limits}: no setting in this study was tested under such limits."
    methods = list(dict.fromkeys(group.method for group in allowed if group.attackers == min(enough)))
    best, second = _best(dataset, methods, metric, min(enough))
    lead = compare(best, second, metric).against(second.method) if second else ""
    when = "at worst " if min(enough) else ""
    sentence = f"With {limits}: {best.method}, which {when}scores {_scored(best, metric, aside=lead)}"
    # A better heat map or ranking is not yet a better decision.
    rivals = [g for g in allowed if g.threat == best.threat and g.method in methods]
    safest = min(rivals, key=lambda group: group.mean(ESCAPES) + group.mean(FALSE_ALARMS))
    if safest.mean(ESCAPES) + safest.mean(FALSE_ALARMS) < best.mean(ESCAPES) + best.mean(FALSE_ALARMS) - LOSS:
        sentence += f". At its own threshold {safest.method} makes fewer mistakes, {_mistakes(safest)}"
    alone = compare(best, best, metric, ("federated", "local"))
    if not (alone.clear and alone.value > 0):
        sentence += f". Going alone, which shares nothing, scores {_scored(best, metric, 'local')}"
    return sentence + "."


def findings(dataset: Dataset, metric: Metric, limits: Limits) -> dict[str, str]:
    """Answers by question. A question that the study did not test is left out."""
    if np.isnan(dataset.reference.mean(metric)):
        return {"Nothing measured": f"This data has no test set that gives {metric.name}."}
    answers = {
        "Should we federate?": _federating(dataset, metric),
        "What does privacy cost?": _privacy(dataset, metric),
        "What if sites lie?": _lying(dataset, metric),
        "Who loses?": _losing(dataset, metric),
        "Best setting": _choice(dataset, metric, limits),
    }
    return {question: answer for question, answer in answers.items() if answer}
