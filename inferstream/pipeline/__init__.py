"""From requests to outcomes: lanes, batching, retries and the memory budget. It knows nothing of Kafka."""

from inferstream.pipeline.pipeline import Pipeline

__all__ = ["Pipeline"]
