"""Sentence embeddings: tokenize a batch with padding, call the model, take the masked mean and normalise it."""

import os
from collections.abc import Sequence

import msgpack
import numpy as np
from tokenizers import Padding, Tokenizer, Truncation
from work import infer, reply, tensor

settings = Tokenizer.from_file(os.environ["TOKENIZER"])
settings.padding, settings.truncation = Padding(), Truncation(256)
tokenizer = settings.compile()


def answer(values: Sequence[bytes]) -> list[bytes]:
    requests = [msgpack.unpackb(value) for value in values]
    encodings = tokenizer.encode_batch([r["input"]["text"] for r in requests])
    ids, mask = np.array([e.ids for e in encodings]), np.array([e.attention_mask for e in encodings])
    states = infer(input_ids=ids, attention_mask=mask).as_numpy("last_hidden_state")
    sums = (mask.astype(np.float32)[:, None] @ states)[:, 0]
    vectors = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    return [
        msgpack.packb(reply(r, {"embedding": tensor(vector.tobytes(), vector.size)}))
        for r, vector in zip(requests, vectors, strict=True)
    ]
