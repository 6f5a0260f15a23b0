"""Text for terminals and logs, in which names from users' files stay text."""


def printable(text: str) -> str:
    """Names come from files, and must not steer the terminal or break a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
