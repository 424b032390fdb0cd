"""Quix Streams, with a batching sink that calls Triton and publishes at each checkpoint."""

from confluent_kafka import Producer
from quixstreams import Application
from quixstreams.sinks import BatchingSink, SinkBatch
from work import BATCH, BOOTSTRAP, GROUP, REPLIES, REQUESTS, answer

producer = Producer({"bootstrap.servers": BOOTSTRAP, "enable.idempotence": True, "delivery.report.only.error": True})


class Infer(BatchingSink):
    def write(self, batch: SinkBatch) -> None:
        for chunk in batch.iter_chunks(BATCH):
            items = list(chunk)
            for item, value in zip(items, answer([item.value for item in items]), strict=True):
                producer.produce(REPLIES, value, item.key, headers=item.headers)
        producer.flush()


app = Application(
    BOOTSTRAP,
    consumer_group=GROUP,
    auto_offset_reset="earliest",
    commit_interval=0.2,
    commit_every=8 * BATCH,
    consumer_extra_config={"fetch.queue.backoff.ms": 10},
)
app.dataframe(app.topic(REQUESTS, value_deserializer="bytes")).sink(Infer())
app.run()
