"""Audit finished detectors: shifted images, evasion, five kinds of data, and the stability of heat maps."""

from argparse import ArgumentParser, Namespace

from fedrobust.commands import auditing, user_path


def add_arguments(parser: ArgumentParser) -> None:
    auditing.add_audit_arguments(parser, "RUN/CATEGORY; several are compared side by side", auditing.PARTS)
    parser.add_argument("--data_root", type=user_path, help="default: the data of the first model's run")


def run(arguments: Namespace) -> None:
    config, sources = auditing.prepare(arguments, has_logits=False)

    from fedrobust.audit.detector.duration import announce
    from fedrobust.audit.detector.inputs import open_audit
    from fedrobust.audit.runner import SHARED_PARTS, run_audit
    from fedrobust.core.folder import claim

    names = arguments.parts or auditing.PARTS
    root = arguments.data_root and arguments.data_root.absolute()
    with claim(arguments.output_dir) as scratch:
        audit = open_audit(sources, root, config, arguments.device, scratch, bool({"adversarial", "dar"} & set(names)))
        announce(audit, names)
        facts = {"kind": "detector", "models": sources, "data": root, "size": None}
        chosen = [part for name, part in SHARED_PARTS.items() if name in names]
        auditing.print_audit(run_audit(audit, chosen, facts, arguments.output_dir, scratch), arguments)
