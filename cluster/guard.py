"""Starting a local Ray that listens on loopback only and reaches out to nothing.

Ray has no switch for some of this, so private names are used, and Ray's version is pinned.
"""

import gc
import logging
import os
import secrets
import site
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import ray
from ray._private import auto_init_hook, parameter, ray_constants, services, worker
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: bind to loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # a stray call must not start another, unguarded Ray
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "ORT_DISABLE_TELEMETRY": "1",
}


@contextmanager
def guarded_ray(*, include_dashboard: bool = False, **init_options: Any) -> Iterator[None]:
    """Ray's processes die with the thread that enters this. On leaving, all is as it was."""
    with ExitStack() as stack:
        stack.callback(AuthenticationTokenLoader.instance().reset_cache)
        stack.enter_context(_environment(_ENVIRONMENT | _fresh_token() | _usual_priority()))
        AuthenticationTokenLoader.instance().reset_cache()
        # Ray has read these three variables already, on import.
        stack.enter_context(_replaced(ray_constants, "ENABLE_RAY_CLUSTER", False))
        stack.enter_context(_replaced(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        stack.enter_context(_replaced(auto_init_hook, "enable_auto_connect", False))

        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="greenroom-")))
        stack.callback(_shut_down)
        with _few_processes(home, has_dashboard=include_dashboard), thread_locals_kept():
            ray.init(
                address="local",
                log_to_driver=False,
                logging_level=logging.ERROR,
                include_dashboard=include_dashboard,
                **init_options,
            )
        yield


@contextmanager
def _few_processes(home: Path, *, has_dashboard: bool) -> Iterator[None]:
    """Ray would start an autoscaler, a reader of logs and, even when it is off, the dashboard."""
    params = partial(
        parameter.RayParams,
        no_monitor=True,
        include_log_monitor=False,  # type: ignore[arg-type]
        dashboard_agent_listen_port=0,  # else fixed, and the machine's next Ray could take no jobs
    )
    start = without_cloud_probes(services.start_ray_process, home)
    start_dashboard = services.start_api_server if has_dashboard else lambda *_, **__: ("", None)
    with (
        _replaced(parameter, "RayParams", params),
        _replaced(services, "start_ray_process", start),
        _replaced(services, "start_api_server", start_dashboard),
    ):
        yield


def _shut_down() -> None:
    """Ray's agents would outlive its shutdown by a minute."""
    node: Any = worker._global_node
    offspring: list[psutil.Process] = []
    for _, process in node.live_processes() if node else []:
        with suppress(psutil.Error):
            offspring += psutil.Process(process.pid).children(recursive=True)
    try:
        ray.shutdown(wait_for_processes=True)
    finally:
        for process in offspring:
            with suppress(psutil.Error):
                process.kill()


@contextmanager
def without_ray_notices() -> Iterator[None]:
    """Ray prints a page for each actor that dies, to standard output, where the answer goes, and
    reports a SIGTERM to this process as a crash.
    """
    with (
        _replaced(worker, "print_to_stdstream", lambda *args, **options: None),
        _replaced(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
        yield


def without_cloud_probes(start_process: Callable[..., Any], home: Path) -> Callable[..., Any]:
    """The dashboard process asks three clouds' metadata addresses which cloud this is, even with
    usage statistics off, unless its home folder holds a cluster config. So it gets such a home.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    private = {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}

    def start(command: list[str], process_type: str, *args: Any, **options: Any) -> Any:
        if process_type == ray_constants.PROCESS_TYPE_DASHBOARD:
            options["env_updates"] = (options.get("env_updates") or {}) | private
        return start_process(command, process_type, *args, **options)

    return start


@contextmanager
def thread_locals_kept() -> Iterator[None]:
    """Ray forks, and the child frees other threads' locals. PyAV keeps a scaler among those, whose
    end would wait for ever for threads that the child does not have.
    """
    objects = gc.get_objects() if "av" in sys.modules else []
    local = [each for each in objects if issubclass(type(each), threading.local)]
    kept = gc.get_referents(*gc.get_referents(*local))
    yield
    del kept


def _fresh_token() -> dict[str, str]:
    """Keeps the machine's other users out, without leaving a token in the home folder."""
    has_own = {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys()
    return {} if has_own else {"RAY_AUTH_TOKEN": secrets.token_hex(32)}


def _usual_priority() -> dict[str, str]:
    """Ray lowers its workers' priority, so any busy program would all but stop the decoder."""
    return {} if "RAY_worker_niceness" in os.environ else {"RAY_worker_niceness": "0"}


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _replaced(module: object, name: str, value: object) -> Iterator[None]:
    before = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before)
