"""`programs/` follow the docs of release 0.1.0 (65ef3d6), and run on it. Never edit one to pass.

They leave jobs and `serve deploy`, which need a cluster, to the `test_on_a_cluster.py` files.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from support import layouts
from support.checkpoints import TOKEN_IDS, write_llama, write_whisper
from support.media_packages import write_package
from support.pipelines import PICTURES
from support.recordings import RATE, clip, write

HERE = Path(__file__).parent
INTERPRETERS = {".py": [sys.executable], ".sh": ["bash", "-euxo", "pipefail"]}


def furnish(folder):
    """A user's models and files. `counter` predicts the last digit of its tokens' sum."""
    write_llama(folder / "writer")
    viewer = shutil.copytree(HERE / "stored/package-1", folder / "viewer")
    write_package(viewer, folder / "omni", "gemma4")
    _write_listener(folder / "listener")
    layouts.save(folder / "counter/onnx/model.onnx", layouts.decoder())
    off_by_one = layouts.decoder(nodes="bias = Div(turn, turn)")
    layouts.save(folder / "counter/onnx/model_q4.onnx", off_by_one)
    layouts.save_json(folder / "counter/config.json", {"max_position_embeddings": 96})

    shelf = folder / "home/packages/acme--viewer"
    shutil.copytree(viewer, shelf / "c0ffee")
    (shelf / "refs").mkdir()
    (shelf / "refs/v2").write_text("c0ffee")

    shutil.copy(PICTURES / "cat.png", folder)
    write(folder / "talk.wav", clip()[: 3 * RATE])


def _write_listener(folder):
    """A Whisper that says "Hi" whatever it hears: each position's embedding picks a token."""
    sizes = {"vocab_size": 512, "max_source_positions": 200, "num_mel_bins": 80}
    write_whisper(folder, tie_word_embeddings=False, **sizes)
    start = TOKEN_IDS["<image>"] + 1  # the first timestamp; there are 50 to a second
    script = [start, *b"Hi", start + 150, TOKEN_IDS["<|im_end|>"]]
    weights = load_file(folder / "model.safetensors")
    for position, token in enumerate(script):
        weights["model.decoder.embed_positions.weight"][position, position] = 1000
        weights["proj_out.weight"][token, position] = 10
    save_file(weights, folder / "model.safetensors")
    controls = {
        "decoder_start_token_id": TOKEN_IDS["<|im_start|>"],
        "no_timestamps_token_id": TOKEN_IDS["<image>"],
    }
    (folder / "generation_config.json").write_text(json.dumps(controls))
    (folder / "preprocessor_config.json").write_text('{"feature_size": 80, "chunk_length": 4}')


@pytest.mark.parametrize("program", sorted(HERE.glob("programs/*.*")), ids=lambda path: path.name)
def test_it_still_runs(program, tmp_path, monkeypatch):
    furnish(tmp_path)
    monkeypatch.setenv("GREENROOM_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for check in ("READY", "HEALTH"):  # or Serve gives up on its proxy when the machine is busy
        monkeypatch.setenv(f"RAY_SERVE_PROXY_{check}_CHECK_TIMEOUT_S", "120")
    subprocess.run([*INTERPRETERS[program.suffix], program], cwd=tmp_path, check=True, timeout=900)
