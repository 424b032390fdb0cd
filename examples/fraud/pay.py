"""Plays a payment service, which knows nothing of inferstream, and a service that reads the scores.

Usage: python pay.py [BOOTSTRAP_SERVERS]
"""

import json
import sys
from pathlib import Path

from kafka import KafkaConsumer, KafkaProducer

servers = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:9092"
payments = Path(__file__).with_name("payments.jsonl").read_bytes().splitlines()

producer = KafkaProducer(bootstrap_servers=servers)
for payment in payments:
    producer.send("payments", payment, key=b"shop-1")
producer.close()

scores = KafkaConsumer("payments.scored", bootstrap_servers=servers, auto_offset_reset="earliest")
for _ in payments:
    reply = json.loads(next(scores).value)
    verdict = f"risk {reply['output']['risk']['data'][0]:.3f}" if reply["status"] == "ok" else reply["error"]["message"]
    print(f"{reply['id']} at {reply['meta']['merchant']}: {verdict}")
scores.close()
