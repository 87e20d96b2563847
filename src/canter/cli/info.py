"""`canter info`."""

import contextlib
import importlib.util
import os
from typing import Annotated, Any

import typer

from canter.cli.demonstrations import Alignment, AlignmentOption, describe
from canter.cli.output import counted, say_facts
from canter.experiment.errors import RunError
from canter.log.optional import how_to_install

_EXTRAS: dict[str, tuple[str, ...]] = {
    "plot": ("matplotlib", "pandas"),
    "tensorboard": ("tensorboard", "PIL"),
    "video": ("moviepy", "pygame"),
    "atari": ("ale_py", "cv2"),
    "export": ("onnxruntime", "onnxscript"),
    "hub": ("huggingface_hub",),
    "minari": ("minari", "h5py", "pyarrow", "PIL"),
    "wandb": ("wandb", "PIL"),
    "mlflow": ("mlflow", "PIL"),
    "tune": ("optuna",),
    "ray": ("ray",),
    "unity": ("grpc", "onnxruntime", "onnxscript", "tensorboard", "PIL"),
    "gym": ("shimmy",),
}


def info(
    source: Annotated[
        str | None, typer.Argument(metavar="DEMONSTRATIONS", help="A .demo or .npz file, a folder, or a Minari id.")
    ] = None,
    alignment: AlignmentOption = Alignment.AUTO,
) -> None:
    """Show versions, hardware, and whether replay works here; or describe demonstrations."""
    if source is not None:
        return describe(source, alignment)
    if alignment is not Alignment.AUTO:
        raise RunError("--alignment is for a .demo file.")

    from canter.store.system import get_system_info

    system = get_system_info(print_info=False)[0]
    del system["GPU Enabled"]
    facts = {"canter": system["canter"], **system, "CUDA": _cuda(), "vectors": _vectors(), "replay": _replay()}
    say_facts(facts | {"cache": _cache(), "extras": _extras()})


def _cuda() -> str:
    import torch

    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return f"{torch.version.cuda}, on {', '.join(names)}" if names else "not available"


def _vectors() -> str:
    from canter.replay.jit import host_target

    try:
        target = host_target()
    except Exception:  # the next line says why
        return "unknown"
    return f"{target.lanes() * 32} bits, or {target.lanes()} floats, for {target.cpu}"


def _sum_of_squares(values: Any) -> Any:
    return (values * values).sum()


def _replay() -> str:
    """Compiles and runs a small step, since nothing less shows that it can be done."""
    import numpy as np

    from canter import replay

    try:
        result = replay.Runtime("replay").step("a test", _sum_of_squares)(np.array([3, 4], np.float32))
    except Exception as error:
        return f"does not work, so training runs eagerly: {error}"
    if result != 25:
        return f"gives a wrong result ({result} for 25): set CANTER_BACKEND=eager, and please report this"
    chosen = os.environ.get("CANTER_BACKEND")
    return f"works (CANTER_BACKEND is {chosen})" if chosen else "works"


def _cache() -> str:
    from canter.replay.cache import cache_folder

    sizes = []
    for entry in cache_folder().glob("*.bin"):
        with contextlib.suppress(OSError):  # another process may have just removed it
            sizes.append(entry.stat().st_size)
    return f"{cache_folder()} ({counted(len(sizes), 'program')}, {sum(sizes) / 1e6:.1f} MB)"


def _extras() -> str:
    has = {extra: all(map(importlib.util.find_spec, packages)) for extra, packages in _EXTRAS.items()}
    present, missing = ([extra for extra in has if has[extra] is wanted] for wanted in (True, False))
    return (", ".join(present) or "none") + (f" (for more, {how_to_install(*missing)})" if missing else "")
