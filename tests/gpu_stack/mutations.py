"""Breaks a copy of playtune in one way at a time. The check that guards it must then fail.

After check-gpu-stack: .venv-stack/bin/python tests/gpu_stack/mutations.py [NAME ...]
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# name: the file in src/playtune, its text, the fault, the check, and its tests that should see it
MUTATIONS = {
    "tree_positions": (
        "models/backends/gpu_trees.py",
        "tree.depths[None]",
        "torch.arange(len(tree))[None]",
        "unsloth_bf16",
        "own_positions",
    ),
    "padded_importance": (
        "training/unsloth_loss.py",
        "blank.masked_scatter(is_answer, advantages)",
        'call.arguments["_advantages"]',
        "unsloth_4bit",
        "importance-unsloth",
    ),
    "stale_swap": (
        "models/backends/base.py",
        "each.copy_(weights[name])",
        "each.data.copy_(weights[name])",
        "unsloth_fp16",
        "swapped",
    ),
    "export_asks_the_hub": (
        "models/backends/gpu.py",
        '"_name_or_path", self.export_source()',
        '"_name_or_path", self.settings.model',
        "unsloth_fp16",
        "no_network",
    ),
    "frozen_student": (
        "models/backends/gpu.py",
        ".last_hidden_state",
        ".last_hidden_state * 0",
        "unsloth_recipe",
        "healed",
    ),
    "base_model_sampled": (
        "models/backends/vllm_sampler.py",
        "lora_request=adapter",
        "lora_request=None",
        "vllm_engine",
        "follow_each_adapter",
    ),
    "stale_cache": (
        "models/backends/vllm_sampler.py",
        "{self._spell}-{self._slot}",
        "{self._spell}",
        "vllm_engine",
        "follow_each_adapter",
    ),
    "no_seed": (
        "models/backends/vllm_sampler.py",
        "seed=request.seed",
        "seed=None",
        "vllm_engine",
        "seeds",
    ),
    "waves": (
        "models/backends/gpu_loading.py",
        "sequences + (sequences == _UNSLOTH_CHOOSES)",
        "sequences",
        "vllm_engine",
        "at_once",
    ),
    "engine_kept": (
        "models/backends/gpu_loading.py",
        "    _release_failed_engine()  #",
        "    pass  #",
        "vllm_engine",
        "had_started",
    ),
    "never_asleep": (
        "models/backends/vllm_sampler.py",
        "self._engine.sleep(level=1)",
        "pass",
        "vllm_recipe",
        "healed",
    ),
}


def is_caught(name):
    file, text, fault, check, tests = MUTATIONS[name]
    with tempfile.TemporaryDirectory() as folder:
        for part in ("src", "tests", "train", "envs", "rewards", "eval"):
            shutil.copytree(ROOT / part, Path(folder, part))
        shutil.copy(ROOT / "pyproject.toml", folder)
        source = Path(folder, "src/playtune", file)
        assert source.read_text().count(text) == 1, f"{name} no longer fits {file}"
        source.write_text(source.read_text().replace(text, fault))
        ended = subprocess.run(
            [
                sys.executable,
                "-P",
                f"{folder}/tests/gpu_stack/run.py",
                "--only",
                check,
                "-k",
                tests,
            ],
            env=os.environ | {"PYTHONPATH": f"{folder}/src"},
            capture_output=True,
            text=True,
        )
    failed = re.search(r"\d+ failed", ended.stdout)  # an error in the set-up does not count
    cause = re.findall(r"(?m)^ *E +(.{1,150})", ended.stdout)[-1:]
    print(f"{name}: {f'{check} fails: {cause}' if failed else 'NOT CAUGHT'}", flush=True)
    return bool(failed)


if __name__ == "__main__":
    caught = [is_caught(name) for name in sys.argv[1:] or MUTATIONS]
    sys.exit(not all(caught))
