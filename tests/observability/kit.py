"""What the tests of this folder share."""

import json

from prometheus_client.parser import text_string_to_metric_families

VECTOR = {"x": ("FP32", [2])}, {"y": ("FP32", [2])}
DOUBLE = *VECTOR, 'return {"y": inputs["x"] * 2}'


def request(model, x=(1, 2), **fields):
    return {"model": model, "input": {"x": list(x)}, **fields}


def measure(worker, name, **labels):
    """The sum of the samples of a metric that have these labels, or None if there is none."""
    values = [
        sample.value
        for family in text_string_to_metric_families(worker.get("/metrics")[1])
        for sample in family.samples
        if sample.name == f"inferstream_{name}" and labels.items() <= sample.labels.items()
    ]
    return sum(values) if values else None


def status(worker):
    return json.loads(worker.get("/status.json")[1])
