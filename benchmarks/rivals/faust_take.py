"""A Faust agent that batches with `take_events`, on uvloop. Run: python faust_take.py worker --without-web"""

import asyncio

import faust
import uvloop
from work import BATCH, BOOTSTRAP, GROUP, REPLIES, REQUESTS, answer

asyncio.set_event_loop(uvloop.new_event_loop())
app = faust.App(
    GROUP, broker=f"kafka://{BOOTSTRAP}", key_serializer="raw", value_serializer="raw", producer_linger=0.005
)
requests, replies = app.topic(REQUESTS), app.topic(REPLIES)


@app.agent(requests)
async def serve(stream: faust.StreamT) -> None:
    async for events in stream.take_events(BATCH, within=0.05):
        for event, value in zip(events, await asyncio.to_thread(answer, [e.value for e in events]), strict=True):
            await replies.send(key=event.key, value=value, headers=event.headers)


if __name__ == "__main__":
    app.main()
