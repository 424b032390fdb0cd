"""Partial replies, which may repeat, go missing or start again, as pieces that add up to the final text."""

from inferstream.client.errors import TextChanged
from inferstream.client.replies import Result


class Pieces:
    def __init__(self) -> None:
        self.is_complete = False
        self._shown = ""
        self._agreed = 0
        """How much of what was shown the current run has produced."""
        self._expected: int | None = 0

    def take(self, result: Result) -> str:
        """The text that `result` adds. Raises `TextChanged` for a final one that contradicts what was shown."""
        text: str = result.output.text
        if result.sequence is None:
            self.is_complete = True
            if not text.startswith(self._shown):
                error = TextChanged("the generation was run again and gave another text, which is in `.result`")
                error.result, error.id, error.model, error.meta = result, result.id, result.model, result.meta
                raise error
            return text[len(self._shown) :]
        if result.sequence == 0:
            self._agreed, self._expected = 0, 0
        if result.sequence != self._expected:
            return ""
        known = self._shown[self._agreed : self._agreed + len(text)]
        if not text.startswith(known):
            self._expected = None
            return ""
        self._agreed, self._expected = self._agreed + len(text), result.sequence + 1
        self._shown += text[len(known) :]
        return text[len(known) :]
