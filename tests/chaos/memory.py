"""Measures the bound on memory, what it costs when the broker is far away, and what an idle worker uses."""

import os
import tempfile
import time
from pathlib import Path

import click
import msgpack
import psutil
from confluent_kafka import Consumer, Producer, TopicPartition

from inferstream.local.kafka import Kafka
from inferstream.local.triton import Triton
from inferstream.schemas.units import MiB
from tests.chaos.deployment import MEMORY, MOST_MEMORY, memory_of
from tests.chaos.rig import link_to
from tests.harness import Service, load_model, wait_for

MODEL = """
while os.path.exists(folder + "/stall"):
    time.sleep(0.05)
return {"y": inputs["x"][:, :1].copy()}
"""


def fill(service, model, rows, count, partitions, **options):
    producer = Producer({"bootstrap.servers": service.bootstrap_servers, "linger.ms": 100, **options})
    for number in range(count):
        row = rows[number % len(rows)]
        tensor = {"datatype": "UINT8", "shape": [len(row)], "data": row}
        while len(producer) > 2e8 / (len(row) + 3000):
            producer.poll(0.01)
        value = msgpack.packb({"model": model, "input": {"x": tensor}})
        producer.produce(service.requests, value, b"key", number % partitions)
    producer.flush()


def reply_times(service, count, partitions):
    """When a tenth of the replies, and when all, were in the log."""
    consumer = Consumer({"bootstrap.servers": service.bootstrap_servers, "group.id": "watcher"})
    topic = [TopicPartition(service.replies_topic, number) for number in range(partitions)]
    for share in (0.1, 1):
        wait_for(lambda share=share: sum(consumer.get_watermark_offsets(p)[1] for p in topic) >= share * count, 300)
        yield time.monotonic()
    consumer.close()


def stalled(deploy, triton, compression):
    """2 GB of 200 kB records on 30 partitions, for a model that stands still and is then let go."""
    with deploy(partitions=30, models={"wide": {}, "narrow": {}}) as service:
        worker = service.start()
        process = psutil.Process(worker.pid)
        time.sleep(2)
        before = sum(process.cpu_times()[:2])
        time.sleep(10)
        idle_size, idle_cpu = process.memory_info().rss, (sum(process.cpu_times()[:2]) - before) / 10
        worker.stop()
        fill(service, "wide", [bytes(200_000)], 10_000, 30, **{"compression.type": compression})
        (triton.repository / "wide/stall").touch()
        worker = service.start()
        time.sleep(10)
        while_stalled = memory_of(worker.pid, "VmHWM")
        (triton.repository / "wide/stall").unlink()
        list(reply_times(service, 10_000, 30))
        ratios = [(size - idle_size) / MEMORY for size in (while_stalled, memory_of(worker.pid, "VmHWM"))]
        print(
            f"{compression}: {ratios[0]:.2f} times the limit while stalled, {ratios[1]:.2f} by the last reply", end="; "
        )
        print(f"idle, {idle_size / MiB:.0f} MiB and {idle_cpu:.1%} of a core")
        return max(ratios) <= MOST_MEMORY and idle_cpu < 0.03


def rate(deploy, link, round_trip):
    link.delay = round_trip / 2
    with deploy(partitions=4, kafka={"bootstrap_servers": link.url}, models={"narrow": {}}) as service:
        fill(service, "narrow", [os.urandom(128) for _ in range(1000)], 600_000, 4)
        service.start()
        start, end = reply_times(service, 600_000, 4)
        return 540_000 / (end - start)


@click.command()
def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "models").mkdir()
        kafka = Kafka(folder / "kafka", full_jit=True)
        with link_to(kafka.nodes[0]) as link, kafka, Triton(folder / "models") as triton:
            for name, width, rows in [("wide", 200_000, 32), ("narrow", 128, 1024)]:
                load_model(triton, name, {"x": ("UINT8", [width])}, {"y": ("UINT8", [1])}, MODEL, max_batch=rows)

            def deploy(**tables):
                return Service(kafka, triton, folder / "service", limits={"memory": f"{MEMORY}B"}, **tables)

            are_bounded = [stalled(deploy, triton, compression) for compression in ("zstd", "gzip", "lz4")]
            near, far = (rate(deploy, link, round_trip) for round_trip in (0, 0.02))
    print(f"small requests a second: {near:,.0f} from a broker on this host, {far:,.0f} from one 20 ms away")
    if not all(are_bounded):
        raise click.ClickException("a target was missed")


if __name__ == "__main__":
    main()
