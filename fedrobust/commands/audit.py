"""Attack a model or a method, to see what it withstands."""

from argparse import ArgumentParser, Namespace

from fedrobust.commands import audit_classifier, audit_corrupt, audit_detector, audit_privacy

_KINDS = {
    "detector": audit_detector,
    "classifier": audit_classifier,
    "privacy": audit_privacy,
    "corrupt": audit_corrupt,
}


def add_arguments(parser: ArgumentParser) -> None:
    kinds = parser.add_subparsers(dest="kind", required=True, metavar="KIND")
    for name, module in _KINDS.items():
        module.add_arguments(kinds.add_parser(name, help=module.__doc__, description=module.__doc__))


def run(arguments: Namespace) -> None:
    _KINDS[arguments.kind].run(arguments)
