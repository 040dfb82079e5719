"""The text and the XML of label files, within their limits."""

import json
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.files import read_limited

MOST_BYTES = 64 * 2**20
_MOST_XML_VALUES = 2_000_000  # tags and attributes
_OPENING_BYTES = 2**16


def opening(path: Path) -> str:
    """The start of a file, which shows what kind it is. A camera's log can be far too long to read whole."""
    with path.open("rb") as file:
        content = file.read(_OPENING_BYTES)
    return content.decode(json.detect_encoding(content), errors="replace")


def read_lines(path: Path) -> list[str]:
    content = read_limited(path, MOST_BYTES)
    try:
        return content.decode(json.detect_encoding(content)).splitlines()
    except UnicodeDecodeError:
        raise FedRobustError(f"{path}: is not UTF-8 text; save it as UTF-8") from None


def read_xml(path: Path) -> Element:
    """The root element. A DOCTYPE is refused, as its entities could stand for gigabytes or for other files."""
    from defusedxml import DefusedXmlException, ElementTree

    content = read_limited(path, MOST_BYTES)
    values = content.count(b"<") + content.count(b"=")
    require(values <= _MOST_XML_VALUES, f"{path}: is over the limit of {_MOST_XML_VALUES:,} tags and attributes")
    try:
        root: Element = ElementTree.fromstring(content, forbid_dtd=True)
    except DefusedXmlException:
        raise FedRobustError(f"{path}: has a DOCTYPE, which a label file must not have; take it out") from None
    except (ParseError, ValueError, LookupError) as error:  # the last two for an encoding that is not read
        raise FedRobustError(f"{path}: not valid XML: {error}") from error
    return root


def child_texts(element: Element) -> dict[str, str]:
    """The text of each child that has any, by its tag."""
    return {child.tag: child.text.strip() for child in element if child.text and child.text.strip()}
