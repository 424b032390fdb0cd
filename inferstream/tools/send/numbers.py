"""Numbers as spreadsheets write them."""

import re
from collections.abc import Iterable

from inferstream.schemas.names import quote

_PLAIN = r"[+-]?(?:\d+(?:{mark}\d*)?|{mark}\d+)(?:[eE][+-]?\d+)?"
_GROUPED = r"[+-]?[1-9]\d{{0,2}}(?:(?:[{group} ']\d{{3}})+|(?:{group}\d\d)+{group}\d{{3}})(?:{mark}\d*)?"
_FORMS = {
    mark: re.compile(f"{_PLAIN}|{_GROUPED}".format(mark=re.escape(mark), group=re.escape(group)), re.ASCII)
    for mark, group in (".,", ",.")
}
_TIDY = {0xFF00 + code: 0x20 + code for code in range(1, 0x20)} | str.maketrans(
    "\u2212\u00a0\u202f\u2019", "-  '", "$€£¥₹"
)
"""Full-width digits, typographic signs and spaces, and currencies."""
_NEGATIVE = re.compile(r"\((.+)\)|(.+)-")  # as accountants write it
_WORDS = {"true": 1, "false": 0}


def readings(cell: str) -> dict[str, float]:
    """The number that a cell is with each decimal mark; empty if it is none."""
    text = cell.translate(_TIDY).strip()
    if negative := _NEGATIVE.fullmatch(text):
        text = "-" + (negative[1] or negative[2]).strip()
    if text.lower() in _WORDS:
        return dict.fromkeys(_FORMS, _WORDS[text.lower()])
    return {mark: _value(text, mark) for mark, form in _FORMS.items() if form.fullmatch(text)}


def decimal_mark(cells: Iterable[str], separator: str) -> str | None:
    """The mark that the cells prove, if any. Between commas, `1.234` needs no proof."""
    proven = {next(iter(found)) for cell in cells if len(found := readings(cell)) == 1}
    return proven.pop() if len(proven) == 1 else "" if separator == "," and not proven else None


def read_number(cell: str, mark: str | None) -> float:
    """`mark` is "" where a point is taken for the decimal mark but a comma is in doubt."""
    found = readings(cell)
    if not found:
        raise ValueError(f"{quote(cell)} is not a number" if cell else "the cell is empty")
    if mark and mark not in found:
        raise ValueError(f"{quote(cell)} is not a number if the decimal mark is {mark!r}, as in the other rows")
    if mark or (mark == "" and "," not in cell):
        return found.get(mark or ".", next(iter(found.values())))
    if len(values := set(found.values())) > 1:
        raise ValueError(f"{quote(cell)} could be {min(values)} or {max(values)}; give the decimal mark with --decimal")
    return values.pop()


def _value(text: str, mark: str) -> float:
    digits = re.sub(rf"[^\d{mark}eE+-]", "", text).replace(mark, ".")
    return int(digits) if digits.lstrip("+-").isdigit() and len(digits) < 20 else float(digits)
