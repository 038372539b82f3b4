"""Checks that the machine has what the GPU packages need.

Each check returns None, or a message that states the problem and how to fix it. run.sh runs this
file before it installs anything, so the file imports only the standard library.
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
_PACKAGES_GIB = 15  # The packages take 9 GiB, and their wheels take more during the install.
_CUDA_12_VLLM = (
    "https://github.com/vllm-project/vllm/releases/download/v0.31.0/"
    "vllm-0.31.0+cu129-cp38-abi3-manylinux_2_28_x86_64.whl"
)
_OLD_DRIVER_FIXES = f"""Do one of these, which docs/gpu.md explains:
  - Install driver 580 or later, or rent a machine that offers CUDA 13.
  - On a data-centre card, install NVIDIA's package cuda-compat-13-0, and then:
      export LD_LIBRARY_PATH=/usr/local/cuda-13.0/compat:$LD_LIBRARY_PATH
  - Install the CUDA 12 builds, and then use `playtune` in place of `bash run.sh`:
      python3 -m venv .venv-cu129 && . .venv-cu129/bin/activate && pip install uv
      uv pip install --torch-backend=cu129 ".[gpu]" "vllm @ {_CUDA_12_VLLM}"
      uv pip uninstall torchcodec"""


def installed_cuda() -> int:
    """Return the major CUDA version that torch was built for.

    The default build has no CUDA version in its version string, so the pinned one is assumed.
    """
    build = re.search(r"\+cu(\d+)\d", metadata.version("torch"))
    return int(build[1]) if build else _PINNED_CUDA


def driver_fault(needed: int = _PINNED_CUDA) -> str | None:
    """Check that the NVIDIA driver supports CUDA version `needed`.

    This asks the library that torch will load, so a CUDA compatibility package is taken into
    account.
    """
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError as error:
        return (
            f"The NVIDIA driver's library cannot be loaded ({error}). Reinstall the driver. "
            "If you use a container, start it with NVIDIA_DRIVER_CAPABILITIES=compute,utility."
        )
    major, minor = version.value // 1000, version.value % 1000 // 10
    if major >= needed:
        return None
    return (
        f"The NVIDIA driver supports CUDA {major}.{minor}, and the packages need CUDA {needed}. "
        + _OLD_DRIVER_FIXES
    )


def compiler_fault() -> str | None:
    """Check for a C compiler, which Triton needs to build its launcher on first use."""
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
        f"Installing needs {_PACKAGES_GIB} GiB, and {folder} has {free:.1f} GiB free. Free some "
        "space, or point PLAYTUNE_VENV at a larger disk. The model and its export take 16 GiB more."
    )


def faults(cuda: int = _PINNED_CUDA) -> list[str]:
    return list(filter(None, [driver_fault(cuda), compiler_fault(), headers_fault()]))


if __name__ == "__main__":
    # A cluster's login node has no GPU, but it installs the packages for the nodes that have one.
    problems = faults() if shutil.which("nvidia-smi") else []
    if not util.find_spec("vllm"):  # An upgrade needs little disk space.
        problems += filter(None, [disk_fault(Path(sys.prefix))])
    sys.exit("\n".join(problems) or None)
