"""What the GPU packages need of a machine. A fault is a message with its cure.

run.sh runs this file before it installs anything, so it imports only the standard library.
"""

import ctypes
import os
import re
import shutil
import sys
import sysconfig
from importlib import metadata, util
from pathlib import Path

_PINNED_CUDA = 13
_PACKAGES_GIB = 15  # 9 installed, and their wheels on the way
_CUDA_12_VLLM = (
    "https://github.com/vllm-project/vllm/releases/download/v0.31.0/"
    "vllm-0.31.0+cu129-cp38-abi3-manylinux_2_28_x86_64.whl"
)
_OLD_DRIVER_CURES = f"""Do one of these, which docs/gpu.md explains:
  - Install driver 580 or later, or rent a machine that offers CUDA 13.
  - On a data-centre card, install NVIDIA's package cuda-compat-13-0, and then:
      export LD_LIBRARY_PATH=/usr/local/cuda-13.0/compat:$LD_LIBRARY_PATH
  - Install the CUDA 12 builds, and then use `playtune` in place of `bash run.sh`:
      python3 -m venv .venv-cu129 && . .venv-cu129/bin/activate && pip install uv
      uv pip install --torch-backend=cu129 ".[gpu]" "vllm @ {_CUDA_12_VLLM}"
      uv pip uninstall torchcodec"""


def installed_cuda() -> int:
    """The major version that torch was built for. Only other builds than the usual one say it."""
    build = re.search(r"\+cu(\d+)\d", metadata.version("torch"))
    return int(build[1]) if build else _PINNED_CUDA


def driver_fault(needed: int = _PINNED_CUDA) -> str | None:
    """Asks the library that torch will load, so that a compatibility package counts."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError as error:
        return (
            f"The NVIDIA driver's library cannot be loaded ({error}). Reinstall the driver; "
            "start a container with NVIDIA_DRIVER_CAPABILITIES=compute,utility."
        )
    major, minor = version.value // 1000, version.value % 1000 // 10
    if major >= needed:
        return None
    return (
        f"The NVIDIA driver supports CUDA {major}.{minor}, and the packages need CUDA {needed}. "
        + _OLD_DRIVER_CURES
    )


def compiler_fault() -> str | None:
    """Triton compiles a launcher at first use, and looks for these."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if any(map(shutil.which, names)):
        return None
    return (
        f"Triton needs a C compiler, and {' or '.join(names)} was not found. On Debian or Ubuntu: "
        "apt install build-essential"
    )


def headers_fault() -> str | None:
    if (header := Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")).exists():
        return None
    return (
        f"Triton needs Python's headers, and there is no {header}. On Debian or Ubuntu: "
        f"apt install python{sysconfig.get_python_version()}-dev"
    )


def disk_fault(folder: Path) -> str | None:
    if (free := shutil.disk_usage(folder).free / 2**30) >= _PACKAGES_GIB:
        return None
    return (
        f"Installing needs {_PACKAGES_GIB} GiB, and {folder} has {free:.1f} GiB free. Free some, "
        "or point PLAYTUNE_VENV at a larger disk. The model and its export take 16 GiB more."
    )


def faults(cuda: int = _PINNED_CUDA) -> list[str]:
    return list(filter(None, [driver_fault(cuda), compiler_fault(), headers_fault()]))


if __name__ == "__main__":
    # A cluster's login node has no card, and installs for the nodes that do.
    found = faults() if shutil.which("nvidia-smi") else []
    if not util.find_spec("vllm"):  # an upgrade needs little
        found += filter(None, [disk_fault(Path(sys.prefix))])
    sys.exit("\n".join(found) or None)
