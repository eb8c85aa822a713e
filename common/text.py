"""Users' text on a terminal or in a log."""


def printable(text: str) -> str:
    """Escape control characters, so that the text forges no line and drives no terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
