"""A Bytewax dataflow over whole fetches. Run: python -m bytewax.run bytewax_flow"""

import bytewax.operators as op
from bytewax.connectors.kafka import KafkaSink, KafkaSinkMessage, KafkaSource, KafkaSourceMessage
from bytewax.dataflow import Dataflow
from work import BATCH, BOOTSTRAP, REPLIES, REQUESTS, answer


def serve(messages: list[KafkaSourceMessage]) -> list[KafkaSinkMessage]:
    chunks = (messages[start : start + BATCH] for start in range(0, len(messages), BATCH))
    return [
        KafkaSinkMessage(message.key, value, headers=message.headers)
        for chunk in chunks
        for message, value in zip(chunk, answer([m.value for m in chunk]), strict=True)
    ]


flow = Dataflow("rival")
source = KafkaSource([BOOTSTRAP], [REQUESTS], batch_size=BATCH, add_config={"fetch.queue.backoff.ms": "10"})
op.output("out", op.flat_map_batch("infer", op.input("in", flow, source), serve), KafkaSink([BOOTSTRAP], REPLIES))
