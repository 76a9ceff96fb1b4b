"""`greenroom doctor`."""

import platform
from collections.abc import Iterable
from importlib import metadata

import typer

_SHOWN = ("greenroom", "ray", "onnxruntime", "onnxruntime-gpu", "onnx", "numpy", "tokenizers")


def doctor() -> None:
    """Check this machine: CPU features, GPUs and installed wheels. Exits 1 on a problem."""
    from greenroom.kernels.cpu.library import NOT_COMPILED, usable_libraries
    from greenroom.kernels.cuda.probe import describe_gpus, why_unavailable
    from greenroom.pipeline.files import home
    from greenroom.pipeline.options import usable_cores

    installed = {
        d.name.lower().replace("_", "-"): d.version for d in metadata.distributions() if d.name
    }
    builds = [library.name for library in usable_libraries()]
    report = {
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "wheels": ", ".join(f"{name} {installed[name]}" for name in _SHOWN if name in installed),
        "cpu": f"{usable_cores()} usable cores",
        "kernels": f"{builds[0]} (this CPU runs: {', '.join(builds)})" if builds else "none",
        "gpu": "; ".join(describe_gpus()) or "none",
        "cuda": why_unavailable() or "ready",
        "home": home(),
    }
    problems = clashes(installed) + (
        [] if builds else [f"{NOT_COMPILED}; until then, ort runs everything"]
    )
    for name, value in (*report.items(), *(("problem", problem) for problem in problems)):
        print(f"{name:9}{value}")
    raise typer.Exit(1 if problems else 0)


def clashes(installed: Iterable[str]) -> list[str]:
    """Wheels that write the same package folder, so that whichever came last has half won."""
    names = sorted(installed)
    flavours = ("", "-gpu", "-directml", "-openvino", "-rocm", "-qnn", "-training")
    rivals = [
        [name for name in names if name in {f"onnxruntime{flavour}" for flavour in flavours}],
        [name for name in names if name == "cupy" or name.startswith(("cupy-cuda", "cupy-rocm"))],
    ]
    advice = "overwrite each other; uninstall them all, then install one"
    return [f"{' and '.join(group)} {advice}" for group in rivals if len(group) > 1]
