"""Each runtime, as functions that do one piece of work once and say how fast it went."""

import json
import os
import re
import subprocess
import time
from pathlib import Path

from greenroom.kernels.cpu.library import usable_libraries

HERE = Path(__file__).parent
CAT = HERE.parents[2] / "docs" / "pictures" / "cat.png"
QUESTION, PHOTO_TOKENS = "Describe this picture in detail.", 48
QUIET = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}

GGUF_TYPES = {"auto": ["f16", "bf16"], "int8": ["Q8_0"], "int4": ["Q4_0"]}
GENAI_TYPES = {"auto": "fp32", "int8": "int8", "int4": "int4"}  # it has no 16 bits on a CPU


class Peers:
    """`folder` is where the Makefile beside this file has run."""

    def __init__(self, folder, threads):
        self.folder, self.threads = folder.resolve(), threads

    def text(self, precision, work):
        """By peer, then by setting: a function that gives tokens a second."""
        llama = {
            f"{kind}, flash attention {flash}": lambda k=kind, f=flash: self._llama(k, f, work)
            for kind in GGUF_TYPES[precision]
            for flash in ("on", "off")
        }
        kind = GENAI_TYPES[precision]
        sizes = work.prompt, work.answer, work.streams
        genai = {kind: lambda: self.script("genai.py", f"genai-{kind}", self.threads, *sizes)}
        return {"llama.cpp": llama, "GenAI": genai}

    def photo(self, precision):
        """Likewise, in photos a second. GenAI cannot run SmolVLM."""
        has_bfloat16 = any(library.has_bf16_dot for library in usable_libraries())
        arguments = self.threads, CAT, QUESTION, PHOTO_TOKENS
        return {
            "llama.cpp": {
                kind: lambda kind=kind: 1 / self._llama_photo(kind.lower())
                for kind in GGUF_TYPES[precision]
            },
            "transformers": {
                dtype: lambda dtype=dtype: 1 / self.script("torch_photo.py", dtype, *arguments)
                for dtype in ["float32", "bfloat16"][: 1 + has_bfloat16]
            },
        }

    def llama_tool(self, name, *arguments):
        return self._output(*self._llama_command(name, *arguments))

    def script(self, name, *arguments):
        """Run in the peers' environment. The result is its last line."""
        lines = self._output("venv/bin/python", "-P", HERE / name, *arguments).splitlines()
        return json.loads(lines[-1])

    def _llama(self, kind, flash, work):
        model = "-m", f"text-{kind}.gguf", "-fa", flash
        if work.streams > 1:
            sizes = "-npp", work.prompt, "-ntg", work.answer, "-npl", work.streams, "-c", 2048
            lines = self.llama_tool("batched-bench", *model, *sizes, "--output-format", "jsonl")
            return work.streams * work.answer / float(re.search(r'"t": ([\d.]+)', lines)[1])
        sizes = ("-p", work.prompt, "-n", 0)
        if work.answer > 1:
            sizes = ("-p", 0, "-n", work.answer, "-d", work.prompt)
        [result] = json.loads(self.llama_tool("bench", *model, *sizes, "-r", 1, "-o", "json"))
        return result["avg_ts"]

    def _llama_photo(self, kind):
        """Seconds from when it starts on the picture, with the model loaded, to its last output."""
        models = "-m", f"photo-{kind}.gguf", "--mmproj", f"mmproj-{kind}.gguf"
        request = "--image", CAT, "-p", QUESTION, "-n", PHOTO_TOKENS, "--temp", 0, "--ignore-eos"
        command = self._llama_command("mtmd-cli", *models, *request)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, cwd=self.folder, text=True, **pipes) as process:
            lines = [(time.perf_counter(), line) for line in process.stdout]
        if process.returncode:
            raise RuntimeError("".join(line for _, line in lines))
        return lines[-1][0] - next(at for at, line in lines if "encoding" in line)

    def _llama_command(self, name, *arguments):
        return [f"llama/build/bin/llama-{name}", "-t", str(self.threads), *map(str, arguments)]

    def _output(self, *command):
        words = list(map(str, command))
        done = subprocess.run(words, cwd=self.folder, env=QUIET, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{' '.join(words)} failed:\n{done.stderr[-2000:]}")
        return done.stdout
