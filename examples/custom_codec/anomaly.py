"""A codec of one's own: sensor readings go in, and out comes whether an autoencoder failed to reproduce them."""

from typing import Annotated

import msgspec
import numpy as np

from inferstream.codecs import Codec, Sample
from inferstream.errors import SetupError


class Anomaly(Codec):
    class Input(msgspec.Struct, forbid_unknown_fields=True):
        readings: Annotated[list[float], msgspec.Meta(min_length=4, max_length=4)]

    class Params(msgspec.Struct, forbid_unknown_fields=True):
        threshold: Annotated[float, msgspec.Meta(gt=0)] = 0.5

    @classmethod
    def check(cls, config):
        super().check(config)
        if "full_scale" not in config.options:
            raise SetupError("options: `full_scale` is missing")

    def encode(self, input, params, load):
        x = np.float32(input.readings) / self.config.options["full_scale"]
        if abs(x).max() > 1:
            raise ValueError("a reading is beyond the sensor's range")
        return Sample({"x": x}, context=(x, params.threshold))

    def decode(self, outputs, context):
        x, threshold = context
        error = float(np.linalg.norm(outputs["y"] - x))
        return {"error": error, "is_anomaly": error > threshold}
