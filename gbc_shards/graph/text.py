"""Tidy text: runs of whitespace become one space, and the ends are stripped."""


def tidy(text: str) -> str:
    # Nearly all text is tidy already, and the space is the only printable whitespace.
    return text.strip() if text.isprintable() and "  " not in text else " ".join(text.split())


def unbracketed(text: str) -> str:
    """Tidy, and with parentheses for the square brackets that mark a prompt's handles."""
    return tidy(text).replace("[", "(").replace("]", ")")
