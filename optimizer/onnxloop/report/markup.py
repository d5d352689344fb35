"""Elements of the page. Text only enters as text, so a name from a model can never become markup."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element

from onnxloop.errors import printable

Content = Element | str | Iterable["Content"] | None


def tag(name: str, /, *content: Content, **attributes: str | float) -> Element:
    """`tag("p.note.red", "text")` has two classes. An underscore in an attribute's name is a dash."""
    name, *classes = name.split(".")
    element = Element(name, {"class": " ".join(classes).strip()} if any(classes) else {})
    for key, value in attributes.items():
        element.set(key.replace("_", "-"), printable(value) if isinstance(value, str) else f"{value:.1f}")
    _fill(element, content)
    return element


def _fill(element: Element, content: Content) -> None:
    if isinstance(content, Element):
        element.append(content)
    elif isinstance(content, str):
        if len(element):
            element[-1].tail = (element[-1].tail or "") + printable(content)
        else:
            element.text = (element.text or "") + printable(content)
    else:
        for part in content or ():
            _fill(element, part)
