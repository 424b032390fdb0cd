"""A producer service. It reads payments as JSON Lines, and needs nothing of the worker but its configuration.

    python checkout.py < payments.jsonl

A large payment waits for its score. Any other is approved at once and scored afterwards, for whoever reads the replies.
"""

import json
import sys

from inferstream import Client, InferenceError

LARGE = 1000


def decide(client: Client, payment: dict) -> str:
    features = [payment["amount"], payment["card_age_days"]]
    about = {"id": payment["id"], "key": payment["card"], "meta": {"card": payment["card"]}}
    if payment["amount"] < LARGE:
        client.publish("fraud", features, **about)
        return "approved"
    try:
        result = client.infer("fraud", features, timeout=10, **about)
    except InferenceError as error:
        return f"held for review ({error.code})"
    return "declined" if result.output["risk"].item() > 0.5 else "approved"


if __name__ == "__main__":
    with Client() as client:  # Closing it waits until Kafka has all that was published.
        for line in sys.stdin:
            payment = json.loads(line)
            print(payment["id"], decide(client, payment))
