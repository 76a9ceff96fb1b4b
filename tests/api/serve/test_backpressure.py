"""Serve's own two relays of a body, joined as a cluster joins them."""

import asyncio
import pickle

from ray import cloudpickle
from ray.serve._private.http_util import ASGIReceiveProxy, MessageQueue
from ray.serve._private.proxy import HTTPProxy

from greenroom.actors.ray_private.serve import pace_replica, proxy_pacer


async def test_a_client_gets_only_a_little_ahead_of_the_ingress():
    sent, queue, proxy = 0, MessageQueue(), object.__new__(HTTPProxy)

    async def client():
        nonlocal sent
        await asyncio.sleep(0)
        sent += 1
        return {"type": "http.request" if sent < 500 else "http.disconnect", "number": sent}

    async def fetch(_):
        await queue.wait_for_message()
        return pickle.dumps(queue.get_messages_nowait())

    pickle.loads(cloudpickle.dumps(proxy_pacer()))(proxy)
    pace_replica(receive := ASGIReceiveProxy({"type": "http"}, None, fetch))
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(proxy.proxy_asgi_receive(client, queue))
        tasks.create_task(receive.fetch_until_disconnect())
        for number in range(1, 501):
            for _ in range(10):  # the ingress is the slower
                await asyncio.sleep(0)
            assert (await receive())["number"] == number > sent - 100
