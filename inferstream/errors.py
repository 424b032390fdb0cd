"""The error that people, rather than programs, are meant to read."""


class SetupError(Exception):
    """Something that the user must put right. Its message names the cause and, where there is one, the remedy.

    Commands print it as one line and exit with status 1.
    """


def one_line(text: object) -> str:
    """Another program's words, fit to be part of a message."""
    return " ".join(str(text).split())
