"""A Faust microservice that reacts to results, asks a model from an agent, and hosts the worker that answers.

python alerts.py worker -l info
"""

import faust

from inferstream.app import add_worker
from inferstream.client import InferenceError
from inferstream.client.faust import add_client, reply_topic
from inferstream.config import load_config

config = load_config()
name = f"{config.kafka.group}-alerts"  # Faust's group must not be the worker's.
app = faust.App(name, broker=[f"kafka://{server}" for server in config.kafka.bootstrap_servers])
app.boot_strategy.enable_web = False  # Faust would want port 6066, as a worker does, and ignores `web_enabled` here.

add_worker(app, config)  # Leave this out where workers run on their own.
client = add_client(app, config)

replies = reply_topic(app, config.topics.replies)
refunds = app.topic(f"{name}.refunds", internal=True, partitions=1)
alerts = app.topic(f"{name}.alerts", internal=True, partitions=1)


async def alert(id, reason):
    await alerts.send(value={"id": id, "reason": reason})


@app.agent(replies)
async def watch_payments(stream):
    """Every reply comes by, whoever asked. Those of payments have their card in `meta`."""
    await alerts.maybe_declare()  # By itself, Faust creates only the topics that it reads.
    async for reply in stream:
        if not (isinstance(reply.meta, dict) and "card" in reply.meta):
            continue
        if isinstance(reply, InferenceError):
            await alert(reply.id, f"not scored: {reply.code}")
        elif reply.output["risk"].item() > 0.5:
            await alert(reply.id, f"risky payment on {reply.meta['card']}")


@app.agent(refunds, concurrency=16)
async def check_refunds(stream):
    """Faust acknowledges an event even if its agent raises, so every failure is dealt with here."""
    await alerts.maybe_declare()
    async for refund in stream:
        try:
            result = await client.infer("fraud", [refund["amount"], refund["card_age_days"]])
        except InferenceError as error:
            await alert(refund["id"], f"not scored: {error.code}")
        else:
            if result.output["risk"].item() > 0.5:
                await alert(refund["id"], "risky refund")


if __name__ == "__main__":
    app.main()
