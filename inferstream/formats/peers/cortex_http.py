"""The remote inference format of Cortex nodes: work of type 1 or 2 in, `{"data", "info"}` out."""

import re
from collections.abc import Callable
from math import prod

import msgspec
from msgspec import Struct

from inferstream.config.tables import Config
from inferstream.errors import SetupError
from inferstream.formats.peers.open_inference import WireTensor, tensors_of
from inferstream.schemas.batch import Outcome
from inferstream.schemas.encoding import ENCODE, UNREADABLE
from inferstream.schemas.messages import Code, Rejected
from inferstream.schemas.names import explain, quote
from inferstream.schemas.signature import Signature
from inferstream.schemas.tensor import DTYPES

_BY_HASH, _BY_CONTENT = 1, 2


class Work(Struct):
    type: int
    model: str
    input: str


class CortexFormat:
    """Turns work into the input of one of our requests, and its outcome into a result."""

    def __init__(self, config: Config) -> None:
        self._tensor_models = set(config.tensor_models)
        self._aliases = {alias.lower(): target for alias, target in config.web.aliases.items()}
        for alias, target in self._aliases.items():
            if target not in config.models and not re.fullmatch("sha256:[0-9a-f]{64}", target):
                raise SetupError(f"web.aliases.{alias}: {target!r} is neither a configured model nor sha256:<hex>")

    def read(self, body: bytes) -> tuple[str, str | bytes]:
        """The model's name or hash, and the input's reference or content. Raises `Rejected`."""
        try:
            work = msgspec.json.decode(body, type=Work)
        except UNREADABLE as error:
            raise Rejected("malformed_request", explain(error, "field", Work)) from None
        if work.type not in (_BY_HASH, _BY_CONTENT):
            raise Rejected("malformed_request", f"`type` must be 1 or 2, not {work.type}")
        model = self._look_up(work.model, "model", "unknown_model")
        return model, self._look_up(work.input, "input", "not_found") if work.type == _BY_HASH else _bytes(work.input)

    def input(self, model: str, content: str | bytes, signature: Callable[[], Signature]) -> object:
        """A tensor for the model's only input or, for any other task, an image."""
        if model in self._tensor_models:
            return {"": {"ref": content} if isinstance(content, str) else _tensor(content, signature())}
        return {"ref" if isinstance(content, str) else "image": content}

    def result(self, outcome: Outcome) -> bytes:
        """Its data is the bytes of the output tensors, one after another or, for any other task, the output as JSON."""
        if outcome.failure:
            data = f"{outcome.failure.code}: {outcome.failure.message}".encode()
        elif outcome.request.model in self._tensor_models:
            parts = [tensor.data for tensor in tensors_of(outcome.output, False).values()]
            data = b"".join(part if isinstance(part, bytes) else b"".join(part) for part in parts)
        else:
            data = ENCODE[True](outcome.output)
        return ENCODE[True]({"data": f"0x{data.hex()}", "info": "error" if outcome.failure else "ok"})

    def _look_up(self, alias: str, field: str, code: Code) -> str:
        if alias.lower() not in self._aliases:
            raise Rejected(code, f"the {field} {quote(alias)} is not in `web.aliases`")
        return self._aliases[alias.lower()]


def _bytes(text: str) -> bytes:
    try:
        content = bytes.fromhex(text[2:])
    except ValueError:
        content = b""
    if text[:2].lower() != "0x" or not content or len(text) != 2 + 2 * len(content):
        raise Rejected("malformed_request", "`input` must be 0x and one or more pairs of hexadecimal digits")
    return content


def _tensor(content: bytes, signature: Signature) -> WireTensor:
    """The work has no datatype or shape, so they are the model's. One variable axis takes up what there is."""
    spec, *others = [spec for spec in signature.inputs if not spec.optional] or signature.inputs
    if others or spec.dims.count(-1) > 1:
        raise Rejected("invalid_input", f"bare bytes need one input with one variable axis at most, not {signature}")
    if spec.datatype == "BYTES":
        return {"datatype": "BYTES", "shape": list(map(abs, spec.dims)), "data": [content]}
    length = len(content) // (abs(prod(spec.dims)) * DTYPES[spec.datatype].itemsize)
    return {"datatype": spec.datatype, "shape": [length if dim == -1 else dim for dim in spec.dims], "data": content}
