"""The service on a Ray Serve of its own."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray import serve
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException

from greenroom.actors.ray_private.serve import PATIENCE_WITH_PROXIES
from greenroom.cluster.connection import connected
from greenroom.cluster.nodes import taken_gpus
from greenroom.pipeline import errors
from greenroom.pipeline.errors import GreenroomError, InputError, UnavailableError
from greenroom.serve.app import INGRESS, application
from greenroom.serve.config import ServiceConfig
from greenroom.serve.lineup import Lineup
from greenroom.serve.running import Running

logger = logging.getLogger(__name__)

_QUIET = {"log_level": "WARNING", "enable_access_log": False}
_ANSWER_SECONDS = 10  # for the ingress to say that it has drained


@contextmanager
def running(config: ServiceConfig, lineup: Lineup, port: int) -> Iterator[Running]:
    def drain(seconds: float) -> int:
        try:
            return int(ingress.drain.remote(seconds).result(timeout_s=seconds + _ANSWER_SECONDS))
        except (RayError, RayServeException, TimeoutError):
            return 0  # an ingress that has died has nothing to finish

    with connected(config.address):
        is_shared = len(config.models) > 1
        # Whoever waits for a lone model should hear of its failure, and not sit through a retry.
        app = application(config, lineup, tries=2 if is_shared else 1)
        with _own_serve(config.http.host, port):
            if taken := taken_gpus():
                logger.warning("others hold %g of Ray's GPUs, so replicas may wait for room", taken)
            ingress = _deployed(app, is_shared=is_shared)
            yield Running(_loaded(ingress), drain)


@contextmanager
def _own_serve(host: str, port: int) -> Iterator[None]:
    """One that runs already would listen where it was told then, and not where we say."""
    if serve.status().proxies:
        ways = "add greenroom to it with `serve deploy`, or end it with `serve shutdown`"
        raise InputError(f"this Ray runs Serve already: {ways}")
    logging.getLogger("ray.serve").disabled = True
    try:
        try:
            serve.start(
                "HeadOnly",
                {"host": host, "port": port},
                logging_config=_QUIET,
                controller_options={"runtime_env": {"env_vars": PATIENCE_WITH_PROXIES}},
            )
        except (RayError, TimeoutError) as error:
            problem = f"Serve did not start to listen on port {port}: {_last_line(error)}"
            raise UnavailableError(problem) from error
        yield
    finally:
        serve.shutdown()  # type: ignore[no-untyped-call]


def _deployed(app: serve.Application, *, is_shared: bool) -> Any:
    """Serve reports a replica that cannot load as the text of its traceback."""
    try:
        return serve.run(app, name=INGRESS, logging_config=_QUIET)
    except RuntimeError as error:
        status = serve.status().applications.get(INGRESS)
        if is_shared and status and (ingress := status.deployments.get(INGRESS)):
            if ingress.status != "DEPLOY_FAILED":  # a model's replicas crashed; the others go on
                return serve.get_app_handle(INGRESS)
        reports = [one.message for one in status.deployments.values()] if status else []
        report = next((text for text in reports if "Traceback" in text), str(error))
        if ours := re.findall(rf"{errors.__name__}\.(\w+): (.*)", report):
            raise getattr(errors, ours[-1][0])(ours[-1][1]) from error
        raise GreenroomError(f"the service did not start: {_last_line(report)}") from error


def _loaded(ingress: Any) -> list[str]:
    try:
        return list(ingress.until_ready.remote().result())
    except RayTaskError as error:
        raise error.cause from None


def _last_line(report: object) -> str:
    return str(report).strip().rpartition("\n")[2]
