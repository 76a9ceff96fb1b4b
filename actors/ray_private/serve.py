"""Private parts of Ray Serve: its routers, its replicas' ports, and its proxies."""

import asyncio
from collections.abc import Callable, Collection
from typing import Any

import ray
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica as serve_replica
from ray.serve._private.constants import RAY_SERVE_ENABLE_HA_PROXY
from ray.serve._private.http_util import ASGIReceiveProxy
from ray.serve.context import _get_global_client
from ray.serve.exceptions import ReplicaUnavailableError
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica
from starlette.types import Message, Receive

IS_BEHIND_HAPROXY: bool = RAY_SERVE_ENABLE_HA_PROXY
# For the controller. By default it gives up on a proxy within seconds, on a merely busy machine.
PATIENCE_WITH_PROXIES = {
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60",
}

_MOST_MESSAGES = 32  # in each of a body's two queues; uvicorn's have up to about 256 KiB
_POLL_SECONDS = 0.01  # neither queue tells when it has room


class NamedReplicaRouter(RequestRouter):
    """The caller names the replica. Serve pickles this class by value.

    The driver chooses and retries, for every door alike, so nothing is queued or probed here.
    """

    async def _choose_replica_for_request(
        self, pending_request: PendingRequest, *, is_retry: bool = False
    ) -> RunningReplica:
        wanted = pending_request.kwargs["replica"]
        if is_retry or wanted not in self.curr_replicas:
            raise ReplicaUnavailableError(f"{wanted} is gone")
        return self.curr_replicas[wanted]

    async def choose_replicas(self, *args: Any, **options: Any) -> list[list[RunningReplica]]:
        raise NotImplementedError("only the queue that this router does without would ask")


class DeploymentView:
    """What a handle's router knows. Make it on the event loop that will use the handle."""

    def __init__(self, handle: Any) -> None:
        handle._init(_run_router_in_separate_loop=False)  # a second thread costs time at each token
        self._router = handle._router._asyncio_router

    @property
    def is_given_up(self) -> bool:
        return not self._router._deployment_available

    @property
    def replica_ids(self) -> Collection[Any]:
        return self._router.request_router.curr_replicas if self._router.request_router else ()


def replica_actor(replica_id: Any) -> Any:
    return ray.get_actor(replica_id.to_full_id_str(), namespace="serve")


async def references_to(response: Any) -> Any:
    """The items of a streamed response, left in the object store."""
    return await response._to_object_ref_gen()


def listen_only_where_ray_does() -> None:
    """After its constructor, a replica opens a gRPC port on every interface, with no setting."""
    host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    own_address = f"[{host}]:0" if ":" in host else f"{host}:0"

    def add_port(server: Any, address: str) -> Any:
        return add_port_to_grpc_server(server, own_address)  # type: ignore[no-untyped-call]

    serve_replica.add_port_to_grpc_server = add_port  # type: ignore[attr-defined]


class Controller:
    def __init__(self) -> None:
        self._client: Any = _get_global_client()

    @property
    def http_host(self) -> str:
        return str(self._client.http_config.host)

    async def proxies(self) -> set[Any]:
        return set((await self._client._controller.get_proxies.remote()).values())


async def in_proxy(
    actor: Any, on_server: Callable[[Any], None], on_relay: Callable[[Any], None]
) -> None:
    """Calls these with its uvicorn server and its `HTTPProxy`, where there may be no greenroom."""

    def call(proxy: Any) -> None:
        _, server = proxy._start_http_server_task.result()
        on_server(server)
        on_relay(proxy.http_proxy)

    await actor.__ray_call__.remote(call)


def proxy_pacer() -> Callable[[Any], None]:
    """A function that has an `HTTPProxy` read a body no faster than the replica takes it.

    Left alone, both take all that they can get and queue it without limit, so an upload that comes
    faster than it is spooled would be held in memory. It is a closure so that it travels by value.
    """

    def pace(proxy: Any) -> None:
        async def relay(receive: Receive, queue: Any) -> Any:
            async def when_there_is_room() -> Message:
                while len(queue._message_queue) >= _MOST_MESSAGES:
                    await asyncio.sleep(_POLL_SECONDS)
                return await receive()

            return await type(proxy).proxy_asgi_receive(proxy, when_there_is_room, queue)

        proxy.proxy_asgi_receive = relay

    return pace


def pace_replica(receive: Receive) -> None:
    """Has the replica take a body from its proxy no faster than the ingress reads it."""
    if not isinstance(receive, ASGIReceiveProxy):  # behind HAProxy, there is no such relay
        return
    fetch, queue = receive._receive_asgi_messages, receive.queue

    async def when_there_is_room(request: Any) -> bytes:
        while queue.qsize() >= _MOST_MESSAGES:
            await asyncio.sleep(_POLL_SECONDS)
        return await fetch(request)

    receive._receive_asgi_messages = when_there_is_room
