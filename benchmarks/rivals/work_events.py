"""Events of a company's own. Avro and Protobuf are read by their libraries directly, with a schema that is known."""

import base64
import io
import json
import os
from collections.abc import Sequence
from operator import attrgetter, itemgetter

import fastavro
import msgpack
import numpy as np
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message_factory import GetMessages
from work import infer, reply, tensor

KIND, SCHEMA = os.environ["EVENTS"], os.getenv("SCHEMA")
getter = attrgetter if KIND == "protobuf" else itemgetter
id_of, features_of = getter("id"), getter(*(f"feature_{n}" for n in range(32)))

if KIND == "avro":
    schema = fastavro.parse_schema(json.loads(SCHEMA))

    def read(value: bytes) -> object:
        return fastavro.schemaless_reader(io.BytesIO(value[5:]), schema)
elif KIND == "protobuf":
    Event = GetMessages([FileDescriptorProto.FromString(base64.b64decode(SCHEMA))])["Event"]

    def read(value: bytes) -> object:
        return Event.FromString(value[6:])
else:
    read = json.loads if KIND == "json" else msgpack.unpackb


def answer(values: Sequence[bytes]) -> list[bytes]:
    events = [read(value) for value in values]
    rows = infer(x=np.array([features_of(event) for event in events], np.float32)).as_numpy("y")
    pairs = zip(events, rows if KIND == "msgpack" else rows.tolist(), strict=True)
    if KIND == "msgpack":
        return [msgpack.packb(reply({"id": id_of(e)}, {"y": tensor(row.tobytes())})) for e, row in pairs]
    return [json.dumps(reply({"id": id_of(e)}, {"y": tensor(row)})).encode() for e, row in pairs]
