"""Users' text, made safe to show."""


def printable(text: str) -> str:
    """On one line, with whatever could steer a terminal or reorder text spelled out, as `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
