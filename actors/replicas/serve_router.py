"""A request router that lets the caller name the replica. Serve pickles this module by value."""

from typing import Any

from ray.serve.exceptions import ReplicaUnavailableError
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica


class NamedReplicaRouter(RequestRouter):
    """The driver chooses and retries, for every door alike, so nothing is queued or probed here."""

    async def _choose_replica_for_request(
        self, pending_request: PendingRequest, *, is_retry: bool = False
    ) -> RunningReplica:
        wanted = pending_request.kwargs["replica"]
        if is_retry or wanted not in self.curr_replicas:
            raise ReplicaUnavailableError(f"{wanted} is gone")
        return self.curr_replicas[wanted]

    async def choose_replicas(self, *args: Any, **options: Any) -> list[list[RunningReplica]]:
        raise NotImplementedError("only the queue that this router does without would ask")
