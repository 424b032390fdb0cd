"""The exceptions that all parts of the package share."""


class SetupError(Exception):
    """Something that the user must put right. Its message names the cause and, where there is one, the remedy.

    Commands print it as one line and exit with status 1.
    """


class Interruption(BaseException):
    """Unwinds through a user's code for reasons of the worker's own. It is no `Exception`, so that none swallows it."""


def one_line(text: object) -> str:
    """Another program's words, fit to be part of a message."""
    return " ".join(str(text).split())
