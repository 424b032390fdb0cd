"""What bare engines and ensembles share: labels, and parameters that are checked against the model."""

from typing import Any

from msgspec.structs import replace

from inferstream.codecs.base import Load, Misfit, Sample
from inferstream.codecs.shared.feed import FedCodec
from inferstream.codecs.shared.labels import Labels
from inferstream.config.models import ModelConfig
from inferstream.errors import SetupError
from inferstream.schemas.limits import Limits
from inferstream.schemas.signature import Signature

NO_OVERLAPS = "the model leaves no overlaps to suppress"


class VisionCodec(FedCodec):
    """Where classes have indexes, a request's `classes` reach `decode` as those."""

    def __init__(self, config: ModelConfig, model: Signature, limits: Limits) -> None:
        super().__init__(config, model, limits)
        self.labels = Labels(config, keep_spaces=config.head == "ctc")
        self._idle: dict[str, str] = {}

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        super().check(config)
        try:
            if _has_indexes(config):
                Labels(config).indexes(config.params.get("classes") or [])
        except ValueError as error:
            raise SetupError(str(error)) from error

    def refuse(self, param: str, reason: str) -> None:
        """Makes it an error to set a parameter that this model has no use for."""
        self._idle[param] = f"params: `{param}` does nothing, since {reason}; leave it out"
        if param in self.config.params:
            raise Misfit(self._idle[param])

    def encode(self, input: Any, params: Any, load: Load) -> Sample:
        for param, complaint in self._idle.items():
            if getattr(params, param) != getattr(self._default_params, param):
                raise ValueError(complaint)
        if getattr(params, "classes", None) is not None and _has_indexes(self.config):
            params = replace(params, classes=self.labels.indexes(params.classes))
        return super().encode(input, params, load)


def _has_indexes(config: ModelConfig) -> bool:
    """An ensemble without `labels` names its classes itself."""
    return bool(config.head or config.labels)
