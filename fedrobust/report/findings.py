"""The report's opening sentences, which judge each setting by its escapes and false alarms."""

from dataclasses import dataclass, replace

import numpy as np

from fedrobust.report.groups import POOLED, Dataset, Group
from fedrobust.report.metrics import ESCAPES, FALSE_ALARMS, Metric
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


def _mistakes(group: Group) -> str:
    """At the model's own threshold."""
    rates = {rate.name: group.mean(rate) for rate in (ESCAPES, FALSE_ALARMS)}
    known = [f"{value:.0%} {name}" for name, value in rates.items() if not np.isnan(value)]
    return " and ".join(known) or "no threshold"


def _result(group: Group, metric: Metric) -> str:
    """No score is given without the mistakes."""
    return f"{_mistakes(group)}, at a score of {group.mean(metric):.3f}"


def _change(group: Group, other: Group, judge: Metric) -> str:
    difference = compare(group, other, judge)
    if np.isnan(difference.value):
        return "They cannot be compared, as one has no threshold."
    return f"In {judge.name} that is {difference.in_words(judge)}."


def _ranked(groups: list[Group], judge: Metric, metric: Metric) -> list[Group]:
    """The best first. A setting with fewer seeds than the others could win by luck, and is left out."""
    seeds = max(len(group.cells) for group in groups)
    complete = [group for group in groups if len(group.cells) == seeds]
    return sorted(complete, key=lambda group: (group.merit(judge), group.merit(metric)), reverse=True)


def _verdict(best: Group, alone: Group, judge: Metric) -> str:
    gain = compare(best, alone, judge)
    if best.is_blind:
        return "Not with these settings, whose decisions are no better than chance"
    if np.isnan(gain.value) or gain.may_be_zero:
        return "No clear gain"
    answer = "yes" if judge.sign * gain.value > 0 else "no"
    return answer.capitalize() if gain.clear else f"On this one seed, {answer}"


def _federating(dataset: Dataset, metric: Metric) -> str:
    judge = dataset.judge(metric)
    alone = dataset.alone(metric)
    candidates = [group for group in dataset.clean if not group.config.privacy] or dataset.clean or dataset.groups
    best = _ranked(candidates, judge, metric)[0]
    setting = best.method + (f" under {best.threat}" if best.attacked else "")
    setting += f", the best of {len(candidates)} settings," if len(candidates) > 1 else ""
    sentences = [
        f"{_verdict(best, alone, judge)}: {setting} has {_result(best, metric)}.",
        f"Sites {alone.method} have {_result(alone, metric)}.",
        _change(best, alone, judge),
        f"All images pooled have {_result(alone.in_arm(POOLED), metric)}.",
    ]
    left_out = [best.site_name(site) for site in best.honest_sites if site not in best.sites]
    if left_out:
        sentences.append(f"These means leave out the sites that attack in other settings: {', '.join(left_out[:10])}.")
    return " ".join(sentences)


def _one_private_setting(dataset: Dataset, group: Group, metric: Metric) -> list[str]:
    floor = compare(group, group.in_arm("floor"), metric)
    has_learned = floor.value > 0 and not floor.may_be_zero
    doubt = "" if has_learned else ", not clearly above a detector with no training data"
    sentences = [f"{group.method} has {_result(group, metric)}{doubt}."]
    plain = dataset.without_privacy(group)
    if not plain:
        kind = group.config.detector
        return [*sentences, f"The cost of privacy itself was not measured: add a run of {kind} with no privacy."]
    sentences.append(f"The same model with no privacy, {plain.method}, has {_result(plain, metric)}.")
    return [*sentences, _change(group, plain, dataset.judge(metric))]


def _privacy(dataset: Dataset, metric: Metric) -> str | None:
    """The most private setting, and the best private one."""
    private = [group for group in dataset.clean if group.config.privacy]
    if not private:
        return None
    whole_images = [group for group in private if group.config.differential_privacy.unit != "patch"] or private
    ranked = _ranked(whole_images, dataset.judge(metric), metric)
    shown = {group.method: group for group in (min(ranked, key=lambda group: group.epsilon), ranked[0])}
    sentences = [sentence for group in shown.values() for sentence in _one_private_setting(dataset, group, metric)]
    usual = dataset.reference
    if not usual.config.privacy and usual.config.detector != ranked[0].config.detector:
        sentences.append(f"Another kind of model, {usual.method}, has {_result(usual, metric)}.")
    return " ".join(sentences)


def _worst_cases(dataset: Dataset, methods: list[str], metric: Metric, attackers: float) -> list[Group]:
    """Each method's worst group with up to that many attackers, the best of them first.

    A method that was spared some attack could win unfairly, so of each kind of model only those that met the most
    take part.
    """
    judge = dataset.judge(metric)
    met = {m: [g for g in dataset.groups if g.method == m and g.attackers <= attackers] for m in methods}
    most = dict[str, int]()
    for groups in met.values():
        kind = groups[0].config.model.detector
        most[kind] = max(most.get(kind, 0), len(groups))
    tested = [groups for groups in met.values() if len(groups) == most[groups[0].config.model.detector]]
    worst = [min(groups, key=lambda group: (group.merit(judge), group.merit(metric))) for groups in tested]
    return _ranked(worst, judge, metric)


def _lying(dataset: Dataset, metric: Metric) -> str | None:
    attacked = list(dict.fromkeys(group.method for group in dataset.groups if group.attacked))
    if not attacked:
        return None
    judge = dataset.judge(metric)
    best = _worst_cases(dataset, attacked, metric, np.inf)[0]
    sentences: list[str] = []
    for method in dict.fromkeys(m for m in (dataset.reference.method, best.method) if m in attacked):
        under_attack = [group for group in dataset.groups if group.method == method and group.attacked]
        worst = min(under_attack, key=lambda group: (group.merit(judge), group.merit(metric)))
        opening = f"The best worst case is that of {method}:" if sentences else f"At worst {method} has"
        sentences.append(f"{opening} {_result(worst, metric)}, under {worst.threat}.")
        clean = dataset.find(method)
        if clean:
            sentences.append(f"With no attack it has {_mistakes(clean)}.")
        most = max(under_attack, key=lambda group: group.mean(ESCAPES))
        if most.mean(ESCAPES) > worst.mean(ESCAPES):
            sentences.append(f"It passes most defects under {most.threat}, with {_mistakes(most)}.")
    alone = dataset.alone(metric)
    return " ".join([*sentences, f"Sites {alone.method} have {_mistakes(alone)}."])


def losers(group: Group, alone: Group, metric: Metric) -> dict[str, float]:
    """The sites that do over 0.02 worse than alone, by more than the seeds' noise, with their loss."""
    sites = [site for site in group.honest_sites if site in alone.honest_sites]
    theirs = dict(zip((cell.config.seed for cell in alone.cells), alone.by_site(metric, sites), strict=True))
    ours = zip(group.cells, group.by_site(metric, sites), strict=True)
    changes = [figures - theirs[cell.config.seed] for cell, figures in ours if cell.config.seed in theirs]
    if not changes:
        return {}
    return {
        site: -gain.mean()
        for site, gain in zip(sites, metric.sign * np.transpose(changes), strict=True)
        if gain.mean() < -LOSS and not gain.mean() + half_width(gain) >= 0
    }


def _losses(scope: str, groups: list[Group], alone: Group, metric: Metric) -> str:
    found = [(loss, site, group) for group in groups for site, loss in losers(group, alone, metric).items()]
    worse = f"worse off than {alone.method} in {metric.name}"
    if not found:
        return f"{scope}, no site is clearly {worse}."
    loss, site, group = max(found, key=lambda entry: entry[0])
    settings = len({group.method for _, _, group in found})
    return (
        f"{scope}, {settings} of {len(groups)} settings leave a site {worse}. "
        f"The most is {metric.change(-metric.sign * loss)}, for site {group.site_name(site)} under {group.method}, "
        f"with {_mistakes(replace(group, sites=[site]))}; alone it has {_mistakes(replace(alone, sites=[site]))}."
    )


def _losing(dataset: Dataset, metric: Metric) -> str | None:
    """A site can rank as well as alone and still pass more defects, if its threshold is set higher."""
    alone = dataset.alone(metric)
    scopes = {
        "With no attack and no privacy": [group for group in dataset.clean if not group.config.privacy],
        "With privacy": [group for group in dataset.clean if group.config.privacy],
    }
    return " ".join(
        _losses(scope, groups, alone, judged)
        for scope, groups in scopes.items()
        for judged in (ESCAPES, metric)
        if any(not np.isnan(group.mean(judged)) for group in groups)
    )


def _choice(dataset: Dataset, metric: Metric, limits: Limits) -> str:
    """Going alone meets any limits, so a setting has to beat it."""
    allowed = [group for group in dataset.groups if group.epsilon <= limits.max_epsilon]
    enough = [group.attackers for group in allowed if group.attackers >= limits.attackers]
    if not enough:
        return f"With {limits}: no setting in this study was tested under such limits."
    judge = dataset.judge(metric)
    alone = dataset.alone(metric)
    methods = list(dict.fromkeys(group.method for group in allowed if group.attackers == min(enough)))
    best, *others = _worst_cases(dataset, methods, metric, min(enough))
    has = f"{'at worst ' if min(enough) else ''}has {_result(best, metric)}"
    if best.is_blind and alone.is_blind:
        return f"With {limits}: none, as no decisions are better than chance. The best, {best.method}, {has}."
    if best.is_blind or alone.merit(judge) >= best.merit(judge):
        return (
            f"With {limits}: {alone.method}, which shares nothing and has {_result(alone, metric)}. "
            f"The best that shares is {best.method}, which {has}."
        )
    rivals = [*others[:1], alone]
    leads = [compare(best, rival, judge).in_words(judge, rival.method) for rival in rivals if rival.mean(judge) >= 0]
    in_judge = f" In {judge.name} that is {'; and '.join(leads)}." if leads else ""
    return f"With {limits}: {best.method}, which {has}.{in_judge}"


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
