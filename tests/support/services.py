"""`greenroom serve` as a process of its own, and what can be seen of it from outside."""

import ipaddress
import json
import os
import re
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

import httpx2
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families


class Service:
    def __init__(self, url, process=None):
        self.url = url
        self.process = process
        self.http = httpx2.Client(base_url=url, timeout=180, trust_env=False)
        self.openai = openai.OpenAI(
            base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=self.http
        )

    @contextmanager
    def connection(self, path, body):
        """Sends a request, and hangs up on leaving."""
        client = HTTPConnection(self.url.removeprefix("http://"))
        with closing(client):
            client.request("POST", path, json.dumps(body), {"content-type": "application/json"})
            yield

    def health(self):
        """Empty until the server answers."""
        with suppress(httpx2.TransportError, ValueError):
            return self.http.get("/health").json()
        return {}

    def samples(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [
            sample
            for family in families
            for sample in family.samples
            if sample.name == f"greenroom_{name}" and labels.items() <= sample.labels.items()
        ]

    def metric(self, name, **labels):
        return sum(sample.value for sample in self.samples(name, **labels))

    def is_idle(self):
        busy = self.metric("requests_under_way") + self.metric("sequences")
        return busy == self.metric("kv_pages", state="held") == 0


def serve_command(model, *flags):
    return [sys.executable, "-P", "-m", "greenroom", "serve", *map(str, (model, *flags))]


def refusal(model, *flags):
    ended = subprocess.run(
        serve_command(model, *flags), capture_output=True, text=True, timeout=300
    )
    assert (ended.returncode, ended.stdout) == (2, "")
    [line] = ended.stderr.splitlines()
    return line


@contextmanager
def served(model, *flags):
    """On a free port, once it says that it is ready."""
    command = serve_command(model, "--port", 0, *flags)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    environment = {k: v for k, v in os.environ.items() if k != "GREENROOM_API_KEY"}
    with subprocess.Popen(command, **pipes, text=True, env=environment) as process:
        try:
            said = ""
            while not (ready := re.search(r"^Serving .* at (http://\S+)$", said, re.MULTILINE)):
                line = process.stdout.readline()
                assert line, f"it ended after saying: {said}"
                said += line
            service = Service(ready[1], process)
            with service.http:
                yield service
        finally:
            process.terminate()
            try:
                process.wait(120)
            finally:
                process.kill()


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def listening_hosts(root):
    """Of a process and all that it has started."""
    hosts = set()
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            hosts |= {s.laddr.ip for s in process.net_connections() if s.status == "LISTEN"}
    return {getattr(host, "ipv4_mapped", None) or host for host in map(ipaddress.ip_address, hosts)}
