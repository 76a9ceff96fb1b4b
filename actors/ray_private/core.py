"""Private parts of Ray Core, of its jobs and of Ray Data."""

import os
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError


class JobChannel:
    """Messages from any process of this job to those that subscribe.

    It is the channel on which Ray publishes errors. That needs no actor and stores nothing, and a
    message outlives its sender.
    """

    def __init__(self) -> None:
        self._worker: Any = ray._private.worker.global_worker
        # Not the job's own id, under which Ray would print each message as an error of its own.
        self._address: Any = ray.JobID(bytes(255 - b for b in self._worker.current_job_id.binary()))

    def publish(self, label: str, text: str, timeout: float) -> bool:
        key = self._address.hex().encode()
        with suppress(OSError, RayError):
            self._worker.gcs_client.publish_error(key, label, text, self._address, timeout=timeout)
            return True
        return False

    def subscribe(self) -> None:
        raylet: Any = ray._raylet
        self._subscriber = raylet.GcsErrorSubscriber(address=self._worker.gcs_client.address)
        self._subscriber.subscribe()

    def receive(self) -> tuple[str, str] | None:
        """The next label and text. None, at once, if it is closed or the head has died."""
        while message := self._subscriber.poll()[1]:
            if message["job_id"] == self._address.binary():
                return message["type"], message["error_message"]
        return None

    def close(self) -> None:
        self._subscriber.close()


def is_in_a_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def stop_executing(dataset: Any) -> None:
    if executor := dataset._current_executor:
        executor.shutdown(force=True)
