"""Checks a request's `meta`. It is copied into the reply as bytes, so the reply's readers must be able to parse it."""

from itertools import chain

import msgspec

from inferstream.schemas.encoding import DECODE, UNREADABLE
from inferstream.schemas.footprint import check_parse_size
from inferstream.schemas.limits import Limits
from inferstream.schemas.messages import Rejected
from inferstream.schemas.names import explain
from inferstream.schemas.units import MiB

MAX_META_BYTES = MiB
MAX_META_DEPTH = 100


def _check_extension(code: int, data: memoryview) -> None:
    if code < 0:
        raise ValueError(f"MessagePack's extension type {code} is reserved")


_READ = msgspec.msgpack.Decoder(ext_hook=_check_extension).decode, DECODE[True]


def check_meta(meta: msgspec.Raw, is_json: bool, limits: Limits) -> None:
    """Raises `Rejected`."""
    may_be_deep = len(meta) > MAX_META_DEPTH
    if may_be_deep:
        if len(meta) > MAX_META_BYTES:
            raise Rejected("too_large", f"`meta` has {len(meta)} bytes; the limit is {MAX_META_BYTES}")
        check_parse_size(meta, is_json, limits)
    try:
        level = [_READ[is_json](meta)]
    except (*UNREADABLE, TypeError, ValueError, OverflowError) as error:
        raise Rejected("malformed_request", f"meta: {explain(error, 'field', None)}") from None
    if may_be_deep:
        for _ in range(MAX_META_DEPTH + 1):
            nested = [item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)]
            level = list(chain.from_iterable(nested))
            if not level:
                return
        raise Rejected("malformed_request", f"`meta` is nested more than {MAX_META_DEPTH} deep")
