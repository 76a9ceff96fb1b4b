"""Ray's private names: the few files that use them, and that the installed Ray still has each."""

import ast
import inspect
import re
from pathlib import Path
from pkgutil import resolve_name

import pytest

import greenroom

ROOT = Path(greenroom.__file__).parent

# By the file that uses them, and then by the module or class that has them.
PRIVATE = {
    "cluster/guard.py": {
        "ray._private.auto_init_hook": "enable_auto_connect RAY_ENABLE_AUTO_CONNECT",
        "ray._private.parameter": "RayParams",
        "ray._private.parameter:RayParams": (
            "no_monitor include_log_monitor dashboard_agent_listen_port"
        ),
        "ray._private.ray_constants": (
            "ENABLE_RAY_CLUSTER PROCESS_TYPE_DASHBOARD RAY_ENABLE_UV_RUN_RUNTIME_ENV"
            " RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER RAY_DISABLE_FAILURE_SIGNAL_HANDLER"
        ),
        "ray._private.services": "start_api_server start_ray_process",
        "ray._private.worker": "_global_node print_to_stdstream",
        "ray._private.node:Node": "live_processes",
        "ray._raylet": "AuthenticationTokenLoader RAY_worker_niceness",
        "ray._common.usage.usage_lib": "RAY_USAGE_STATS_REPORT_URL",
    },
    "actors/ray_private/core.py": {
        "ray._private.worker": "global_worker gcs_client",
        "ray._private.worker:Worker": "current_job_id",
        "ray._raylet": "GcsErrorSubscriber",
        "ray._raylet:InnerGcsClient": "publish_error",
        "ray._private.runtime_env.constants": "RAY_JOB_CONFIG_JSON_ENV_VAR",
        "ray.data:Dataset": "_current_executor",
    },
    "actors/ray_private/serve.py": {
        "ray._common.tls_utils": "add_port_to_grpc_server",
        "ray.actor": "__ray_call__",
        "ray.serve._private.client:ServeControllerClient": "_controller http_config",
        "ray.serve._private.common:ReplicaID": "to_full_id_str",
        "ray.serve._private.constants": (
            "RAY_SERVE_ENABLE_HA_PROXY RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S"
            " RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S"
        ),
        "ray.serve._private.controller:ServeController": "get_proxies",
        "ray.serve._private.http_util": "ASGIReceiveProxy",
        "ray.serve._private.http_util:ASGIReceiveProxy": "_receive_asgi_messages",
        "ray.serve._private.http_util:MessageQueue": "_message_queue",
        "ray.serve._private.proxy": "_start_http_server_task http_proxy",
        "ray.serve._private.proxy:HTTPProxy": "proxy_asgi_receive",
        "ray.serve._private.replica": "add_port_to_grpc_server",
        "ray.serve._private.router:AsyncioRouter": "_deployment_available request_router",
        "ray.serve._private.router:CurrentLoopRouter": "_asyncio_router",
        "ray.serve.context": "_get_global_client",
        "ray.serve.handle": "_run_router_in_separate_loop",
        "ray.serve.handle:DeploymentHandle": "_init _router",
        "ray.serve.handle:DeploymentResponseGenerator": "_to_object_ref_gen",
        "ray.serve.request_router:RequestRouter": "_choose_replica_for_request",
    },
}
DOCUMENTED = {
    *("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"),
    "RAY_USAGE_STATS_ENABLED",
}
PYTHONS_OWN = {"_exit", "_replace", "_asdict", "_fields"}


@pytest.mark.parametrize("file", PRIVATE)
def test_the_installed_ray_has_each(file):
    text = (ROOT / file).read_text()
    for owner, names in PRIVATE[file].items():
        for name in names.split():
            assert name in text, f"{file} no longer uses {name}"
            assert has(resolve_name(owner), name), f"{owner} has no {name}"


def has(owner, name):
    """An instance's attribute, a keyword or an environment variable shows only in the source."""
    if hasattr(owner, name):
        return True
    if getattr(owner, "__file__", "").endswith(".so"):  # whose settings take the prefix RAY_
        return name.removeprefix("RAY_").encode() in Path(owner.__file__).read_bytes()
    if inspect.ismodule(owner):
        return re.search(rf"\b{name}\b", Path(owner.__file__).read_text())
    return any(re.search(rf"self\.{name}\b", inspect.getsource(c)) for c in owner.__mro__[:-1])


def test_no_other_is_used_and_none_elsewhere():
    layers = ("actors", "batch", "bench", "cli", "cluster", "protocols", "serve")
    files = [*ROOT.glob("*.py"), *(f for layer in layers for f in (ROOT / layer).rglob("*.py"))]
    nodes = {f.relative_to(ROOT).as_posix(): [*ast.walk(ast.parse(f.read_bytes()))] for f in files}
    ours = {name for own in nodes.values() for node in own for name in defined_by(node)}
    for file, own in nodes.items():
        owners = PRIVATE.get(file, {})
        listed = {*re.findall(r"\w+", " ".join([*owners, *owners.values()]))}
        used = {name for node in own for name in private_in(node, ours | PYTHONS_OWN)}
        assert used - DOCUMENTED <= listed, file


def defined_by(node):
    match node:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
            yield name
        case ast.Attribute(value=ast.Name("self"), attr=name):
            yield name


def private_in(node, known):
    match node:
        case ast.Import() | ast.ImportFrom():
            words = re.findall(r"\w+", ast.unparse(node))
            yield from (word for word in words if words[1] == "ray" and word.startswith("_"))
        case ast.Attribute(attr=name) | ast.keyword(arg=str(name)) if name not in known:
            yield from re.findall(r"^_[a-zA-Z]\w*|^__ray_\w+", name)
        case ast.Constant(str(text)):
            yield from re.findall(r"^(?:RAY_|__ray_)\w+$", text)
