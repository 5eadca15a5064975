"""Keeps text from a model or a device from steering the terminal."""

import re
import threading

ASKING = threading.Lock()
"""Held while the user is asked, since several boards may be logged in to at once."""

# Control characters but the tab and the newline, and those that reverse the direction of text.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """The text, with such characters written as escapes."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    """The same for a name, which must not start a line of its own either."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")
