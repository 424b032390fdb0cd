"""A user's codec that goes wrong in the way that a request's text asks for. Only the workers import it."""

import numpy as np

from inferstream.codecs import Codec, Sample


class Raising(Codec):
    def encode(self, input, params, load):
        text = input["text"]
        if text == "reject":
            raise ValueError("this text is not welcome")
        if text == "raise in encode":
            raise self._lost_connection()
        return Sample({"x": np.frombuffer(text.encode(), np.uint8)}, context=text)

    def decode(self, outputs, context):
        if context == "raise in decode":
            raise self._lost_connection()
        return {
            "y": {"return an object": object(), "return complex numbers": np.array([1j])}.get(context, outputs["y"])
        }

    def _lost_connection(self):
        return ConnectionError(f"cannot reach postgres://scorer:{self.config.options['password']}@features")
