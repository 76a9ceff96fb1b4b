"""`greenroom batch` over rows of text, as a process of its own."""

import re
import sys

import psutil

from support.batches import prompts, write_jsonl

FLAGS = "--ignore-eos", "--temperature=0", "--device=cpu", "--speculate=off"


class Batch:
    def __init__(self, model, rows, tokens, folder):
        files = write_jsonl(folder / f"{rows}.jsonl", prompts(rows)), folder / f"{rows}-out.jsonl"
        command = [sys.executable, "-P", "-m", "greenroom", "batch", model, *files, *FLAGS]
        self._log = folder / f"{rows}.log"
        with self._log.open("w") as log:
            self.process = psutil.Popen([*command, f"--max-tokens={tokens}"], stderr=log)

    def speed(self):
        """Waits for its end. Tokens a second, from the start of the first row to the last."""
        self.process.wait()
        summary = re.search(r" 0 failed, ([\d.]+) tokens/s\]", log := self._log.read_text())
        assert summary, log
        return float(summary[1])
