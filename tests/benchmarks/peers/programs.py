"""Starting the peers' programs, in the folder where the Makefile beside this file has run."""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

from greenroom.pipeline.options import usable_cores

SCRIPTS = Path(__file__).resolve().parent / "scripts"


class Programs:
    def __init__(self, folder, isa):
        self.folder = folder.resolve()
        # On our path, transformers would take tests/kernels for the package of that name.
        self._environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        self._environment |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
        if isa == "avx2":
            library = (self.folder / "llama/avx2/bin").resolve(strict=True)
            self._environment["LD_LIBRARY_PATH"] = str(library)

    def llama(self, tool, *arguments):
        """What it prints."""
        return self._output(llama_command(tool, *arguments))

    def script(self, name, *arguments, venv="venv"):
        """Its last line, which is JSON."""
        command = [f"{venv}/bin/python", SCRIPTS / name, usable_cores(), *arguments]
        return json.loads(self._output(command).splitlines()[-1])

    @contextmanager
    def resident(self, name, *arguments):
        """A script that keeps its model loaded, as a function from a question to its answer."""

        def ask(question):
            print(json.dumps(question), file=process.stdin, flush=True)
            return json.loads(next(line for line in process.stdout if line.startswith("[")))

        command = ["venv/bin/python", SCRIPTS / name, usable_cores(), *arguments]
        with self.start(command, stdin=subprocess.PIPE) as process:
            ask([])  # answered once it has loaded, which would disturb another's turn
            yield ask

    def start(self, command, **streams):
        place = {"cwd": self.folder, "env": self._environment}
        words = list(map(str, command))
        return subprocess.Popen(words, stdout=subprocess.PIPE, text=True, **place, **streams)

    def _output(self, command):
        with self.start(command, stderr=subprocess.PIPE) as process:
            output, errors = process.communicate()
        if process.returncode:
            raise RuntimeError(f"{' '.join(process.args)} failed:\n{errors[-2000:]}")
        return output


def llama_command(tool, *arguments):
    return [f"llama/tools/bin/llama-{tool}", "-t", usable_cores(), *arguments]
