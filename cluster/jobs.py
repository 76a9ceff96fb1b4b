"""Running a greenroom command as a Ray job."""

import asyncio
import logging
import os
import shlex
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ray.job_submission import JobStatus, JobSubmissionClient

from greenroom.cluster.shipping import pack
from greenroom.pipeline.errors import GreenroomError, InputError, UnavailableError, one_line

logger = logging.getLogger(__name__)

QUIET = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def run_job(url: str, arguments: Sequence[str], files: Mapping[str, str], *, pip: bool) -> int:
    """Follows the job's log, and gives its exit code. `files` are put in its working folder."""
    _check_server(url)
    logging.getLogger("ray.dashboard").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory(prefix="greenroom-") as scratch:
        environment = _runtime_env(Path(scratch), files, pip=pip)
        with _asking(f"cannot submit to {url}"):
            client = _client(url)
            command = shlex.join(["python", "-m", "greenroom", *arguments])
            job = client.submit_job(entrypoint=command, runtime_env=environment)
    print(f"[submitted as {job}]", file=sys.stderr, flush=True)

    stopping = f"`ray job stop --address {url} {job}` stops it"
    try:
        with _asking(f"lost sight of the job, which may still run ({stopping})"):
            asyncio.run(_follow(client, job))
            while not (details := client.get_job_info(job)).status.is_terminal():
                time.sleep(1)
    except (KeyboardInterrupt, SystemExit):
        logger.warning("the job goes on; %s", stopping)
        raise
    if details.status == JobStatus.SUCCEEDED:
        return 0
    if details.status == JobStatus.FAILED and (code := details.driver_exit_code):
        return code if code > 0 else 128 - code
    cause = one_line(GreenroomError(details.message or ""))
    raise GreenroomError(f"the job {job} ended as {details.status}: {cause}")


def _check_server(url: str) -> None:
    """Ray's client has no timeout, and takes any other scheme for a module to import."""
    try:
        parts = urlsplit(url)
        port = parts.port or {"http": 80, "https": 443}[parts.scheme]
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError
    except (ValueError, KeyError):
        raise InputError(f"{url!r} is not a job server's URL, like http://127.0.0.1:8265") from None
    with _asking(f"cannot reach {url}"):
        socket.create_connection((parts.hostname, port), timeout=10).close()


def _client(url: str) -> JobSubmissionClient:
    """Ray would let these variables overrule the URL."""
    names = os.environ.keys() & {"RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"}
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        return JobSubmissionClient(url)
    finally:
        os.environ.update(hidden)


def _runtime_env(scratch: Path, files: Mapping[str, str], *, pip: bool) -> dict[str, Any]:
    pack(scratch)
    (work := scratch / "work").mkdir()
    for name, text in files.items():
        (work / name).write_text(text, encoding="utf-8")
    return {
        "py_modules": [str(scratch / "greenroom")],
        "working_dir": str(work),
        "env_vars": QUIET,
        **({"pip": (scratch / "requirements.txt").read_text().splitlines()} if pip else {}),
    }


async def _follow(client: JobSubmissionClient, job: str) -> None:
    async for text in client.tail_job_logs(job):
        print(text, end="", file=sys.stderr, flush=True)


@contextmanager
def _asking(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # from requests, aiohttp or Ray
        raise UnavailableError(f"{problem}: {one_line(error)}") from error
