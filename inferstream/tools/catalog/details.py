"""One model on one server: its versions, its signature, and the tasks that fit it."""

from msgspec import Struct

from inferstream.codecs.fitting import Fit, fitting_codecs, why_unfit
from inferstream.config.tables import Config
from inferstream.schemas.signature import Signature
from inferstream.triton.control import Control, ModelState, loaded


class Details(Struct, frozen=True):
    name: str
    versions: list[ModelState]
    signature: Signature | None = None
    """That of the latest version that is loaded, if any is."""
    fits: list[Fit] = []
    configured: dict[str, str | None] = {}
    """Each table that uses the model, and why it cannot, if so."""


def details_of(name: str, control: Control, config: Config) -> Details:
    name = config.in_triton(name)
    states = control.versions(name)
    if not (versions := loaded(states)):
        return Details(name, states)
    signature = control.signature(name, max(versions))
    configured = {
        table: why_unfit(model, signature, config.limits)
        if model.version in (None, *versions)
        else f"its version {model.version} is not loaded"
        for table, model in config.models.items()
        if config.in_triton(table) == name
    }
    return Details(name, states, signature, fitting_codecs(signature), configured)
