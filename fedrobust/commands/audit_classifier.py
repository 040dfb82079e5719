"""Audit image classifiers: the detector's parts with AutoAttack, attacks on confidence, and robustness measures."""

from argparse import ArgumentParser, Namespace
from functools import partial

from fedrobust.commands import add_labelled_arguments, auditing, user_path

_PARTS = (*auditing.PARTS, "uncertainty")


def add_arguments(parser: ArgumentParser) -> None:
    models = "a timm name, module:factory, or a folder from 'fedrobust train'"
    auditing.add_audit_arguments(parser, models, (*_PARTS, "measures"))
    add_labelled_arguments(parser)
    parser.add_argument(
        "--train_data", type=user_path, help="for the part 'measures', which it adds to the default parts"
    )


def run(arguments: Namespace) -> None:
    config, sources = auditing.prepare(arguments, has_logits=True)

    from fedrobust.audit.classifier.inputs import open_audit, training_examples
    from fedrobust.audit.classifier.measures import measures
    from fedrobust.audit.classifier.uncertainty import uncertainty
    from fedrobust.audit.runner import SHARED_PARTS, Part, run_audit
    from fedrobust.classifiers.data import checked_size
    from fedrobust.core.folder import claim

    audit, models, size = open_audit(sources, arguments.data, checked_size(arguments.size), config, arguments.device)
    train = arguments.train_data and training_examples(audit, arguments.train_data, arguments.data, size)
    initials = {source.name: model.initial for source, model in zip(sources, models, strict=True)}
    parts: dict[str, Part] = SHARED_PARTS | {
        "uncertainty": uncertainty,
        "measures": partial(measures, initials=initials, train=train),
    }
    names = arguments.parts or [*_PARTS, *(["measures"] if train else [])]
    facts = {"kind": "classifier", "models": sources, "data": arguments.data.absolute(), "size": size}
    with claim(arguments.output_dir) as scratch:
        chosen = [part for name, part in parts.items() if name in names]
        auditing.print_audit(run_audit(audit, chosen, facts, arguments.output_dir, scratch), arguments)
