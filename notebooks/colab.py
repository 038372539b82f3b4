# ---
# jupyter:
#   accelerator: GPU
#   colab:
#     gpuType: T4
#   jupytext:
#     notebook_metadata_filter: accelerator,colab,-jupytext.text_representation
#   kernelspec:
#     display_name: Python 3
#     name: python3
# ---

# %% [markdown]
# # playtune: teach a model to read the news and invest
#
# This trains Qwen3-4B with a warm start and three phases of GRPO, and proves on held-out games
# whether it learned. Then you write a reward of your own, and compare.
#
# Choose **Runtime > Change runtime type > T4 GPU**, then **Runtime > Run all**. After a disconnect,
# run all again: the run is on your Drive, and goes on from a checkpoint at most five minutes old.
#
# The market's shocks are invented. Nothing here is investment advice.

# %%
# A git URL of playtune, or the path of an archive of it. If it is empty, you can upload one.
SOURCE = ""  # @param {type:"string"}
# `auto` goes by the GPU. `smoke` tries everything in minutes, on a tiny model.
PROFILE = "auto"  # @param ["auto", "smoke", "cpu", "t4", "l40s", "a100"]
NAME = "portfolio"  # @param {type:"string"}

# %% [markdown]
# ## Install
#
# To make an archive, run `git archive -o playtune.zip HEAD` in a clone. It is kept on your Drive.

# %%
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

home = Path("runs").absolute()
if "google.colab" in sys.modules:
    from google.colab import drive

    drive.mount("/content/drive")
    home = Path("/content/drive/MyDrive/playtune")
home.mkdir(parents=True, exist_ok=True)

if not importlib.util.find_spec("playtune"):
    if not SOURCE and not list(home.glob("playtune*.*")):
        from google.colab import files

        for uploaded in files.upload():
            shutil.move(uploaded, home / f"playtune-{uploaded}")
    source = SOURCE or str(max(home.glob("playtune*.*"), key=lambda each: each.stat().st_mtime))
    is_file = Path(source).exists()
    address = Path(source).absolute().as_uri() if is_file else f"git+{source.removeprefix('git+')}"
    extra = "[gpu]" if shutil.which("nvidia-smi") else ""
    print("Installing. With the GPU packages this takes several minutes.")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if extra and "google.colab" in sys.modules:
        # pip would keep Colab's builds of these, which can be for another CUDA than vLLM's.
        theirs = ["torch", "torchaudio", "torchcodec", "torchvision"]
        subprocess.run([*pip, "uninstall", "--yes", *theirs], capture_output=True)
    install = [*pip, "install", f"playtune{extra} @ {address}"]
    installed = subprocess.run(install, capture_output=True, text=True)
    if installed.returncode:
        raise RuntimeError(f"The installation failed:\n{installed.stderr[-3000:]}")
    importlib.invalidate_caches()

from playtune import run_live, show_report

# %% [markdown]
# ## Train
#
# The line `Backend` says what samples the answers. If vLLM cannot start on a T4, the model itself
# does, which is much slower, and the line says why. The merged model would take 8 GB of your Drive,
# so it is left out.

# %%
default = home / f"{NAME}_{PROFILE}_{'gpu' if shutil.which('nvidia-smi') else 'cpu'}"
options = ["--set", "export=false", "--resume"]
run_live("v2_phase_all", "--profile", PROFILE, *options, "--out", default)

# %%
show_report(default)

# %%
run_live("ask", default, "Oil exporters agree to cut their output")

# %% [markdown]
# ## Your own reward
#
# Edit the function. It joins the rewards of each phase, and training starts again from the same
# warm start. Give an invalid answer your lowest value, or the model learns to write junk.

# %%
REWARD = '''
def reward(episode):
    """A penalty for putting more than 80% in one asset."""
    if not episode.valid:
        return -0.2
    return -max(0.0, max(episode.facts["action"]["weights"].values()) - 0.8)
'''

# %%
import hashlib
import json

# Each version of the reward gets a run of its own.
mine = home / f"{default.name}_{hashlib.sha256(REWARD.encode()).hexdigest()[:6]}"
(reward := home / f"{mine.name}_reward" / "mine.py").parent.mkdir(exist_ok=True)
reward.write_text(REWARD, encoding="utf-8")
profile = json.loads((default / "config.json").read_text())["settings"]["profile"]
start = ["--profile", profile, "--adapter", default / "adapters/sft", "--skip-sft"]
run_live("v2_phase_all", *options, *start, "--rewards", f"+{reward}", "--out", mine)

# %%
run_live("compare", default, mine)

# %% [markdown]
# That compares two models. Another seed would have trained two others, so to judge the reward
# itself, use several seeds:
#
# ```python
# arms = ["--arm", "default", "--arm", f"mine=+{reward}", "--seeds", 3]
# run_live("ablate", "v2_phase_all", "--profile", PROFILE, *arms, "--out", home / "ablation")
# ```
#
# To write a merged model that plain transformers and vLLM load: `run_live("export", default)`.
