"""Each runtime, as functions that do some pieces of work once and say how fast each went."""

import json
import os
import re
import subprocess
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path

from greenroom.kernels.cpu.library import usable_libraries

HERE = Path(__file__).parent
CAT = HERE.parents[2] / "docs" / "pictures" / "cat.png"
QUESTION, PHOTO_TOKENS = "Describe this picture in detail.", 48
QUIET = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}

GGUF_TYPES = {"auto": ["f16", "bf16"], "int8": ["Q8_0"], "int4": ["Q4_0"]}
GENAI_TYPES = {"auto": "fp32", "int8": "int8", "int4": "int4"}  # it has no 16 bits on a CPU
HELD_TO_AVX2 = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
}


class Peers:
    """`folder` is where the Makefile beside this file has run, for this `isa`."""

    def __init__(self, folder, threads, isa="native"):
        self.folder, self.threads, self._isa = folder.resolve(), threads, isa
        self._environment = QUIET | (HELD_TO_AVX2 if isa == "avx2" else {})
        builds = [library.name for library in usable_libraries()]
        self._is_held_back = isa not in ("native", builds[0])
        self._has_bfloat16 = "avx512_bf16" in builds and not self._is_held_back

    def text(self, model, precision):
        """By peer, then by setting: a function from names of works to their tokens a second."""
        kinds, export = GGUF_TYPES[precision], GENAI_TYPES[precision]
        llama = {
            f"{kind}, flash attention {flash}": partial(self._llama, model, kind, flash)
            for kind in kinds
            for flash in model.flash_attention
        }
        genai = partial(self._python, "time_genai.py", model, f"genai-{export}")
        openvino = partial(self._python, "time_openvino.py", model, f"{kinds[0]}.gguf")
        peers = {"llama.cpp": llama, "GenAI": {export: genai}, "OpenVINO": {kinds[0]: openvino}}
        if self._is_held_back:
            del peers["GenAI"]  # ONNX Runtime has no setting that limits its instructions
        return peers

    def photo(self, precision):
        """Likewise, in photos a second, for the peers that can run SmolVLM from these files."""
        arguments = self.threads, CAT, QUESTION, PHOTO_TOKENS
        return {
            "llama.cpp": {
                kind: lambda _, kind=kind: [1 / self._llama_photo(kind.lower())]
                for kind in GGUF_TYPES[precision]
            },
            "transformers": {
                dtype: lambda _, dtype=dtype: [1 / self.script("torch_photo.py", dtype, *arguments)]
                for dtype in ["float32", "bfloat16"][: 1 + self._has_bfloat16]
            },
        }

    def llama_tool(self, name, *arguments):
        return self._output(*self._llama_command(name, *arguments))

    def script(self, name, *arguments):
        """Run in the peers' environment. The result is its last line."""
        lines = self._output("venv/bin/python", HERE / name, *arguments).splitlines()
        return json.loads(lines[-1])

    def _python(self, script, model, file, names):
        works = [asdict(model.work(name)) | {"warm_up": model.warm_up} for name in names]
        return self.script(script, f"{model.size}-{file}", self.threads, json.dumps(works))

    def _llama(self, model, kind, flash, names):
        flags = "-m", f"{model.size}-{kind}.gguf", "-fa", flash
        return [self._llama_speed(flags, model.work(name), model.warm_up) for name in names]

    def _llama_speed(self, flags, work, warm_up):
        if work.streams > 1:
            sizes = "-npp", work.prompt, "-ntg", work.answer, "-npl", work.streams, "-c", 2048
            lines = self.llama_tool("batched-bench", *flags, *sizes, "--output-format", "jsonl")
            return work.streams * work.answer / float(re.search(r'"t": ([\d.]+)', lines)[1])
        sizes = "-p", f"{warm_up},{work.prompt}", "-n", 0, "--no-warmup"
        if work.answer > 1:
            sizes = "-p", 0, "-n", work.answer, "-d", work.prompt
        results = json.loads(self.llama_tool("bench", *flags, *sizes, "-r", 1, "-o", "json"))
        return results[-1]["avg_ts"]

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
        tool = f"llama/{self._isa}/bin/llama-{name}"
        return [tool, "-t", str(self.threads), *map(str, arguments)]

    def _output(self, *command):
        words = list(map(str, command))
        done = subprocess.run(
            words, cwd=self.folder, env=self._environment, capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(f"{' '.join(words)} failed:\n{done.stderr[-2000:]}")
        return done.stdout
