"""Breaks a copy of playtune in one way at a time. The test that guards it must then fail.

After check-gpu-stack: .venv-stack/bin/python tests/gpu_stack/mutations.py [NAME ...]
"""

import re
import shutil
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# Each entry has a file in src/playtune, a piece of its text, the faulty replacement for that text,
# the check to run, and the test in that check that must fail.
MUTATIONS = {
    "tree_positions": (
        "models/backends/gpu_trees.py",
        "tree.depths[None]",
        "torch.arange(len(tree))[None]",
        "unsloth_bf16",
        "test_each_branch_of_a_tree_has_its_own_positions",
    ),
    "padded_importance": (
        "training/unsloth_loss.py",
        "blank.masked_scatter(is_answer, advantages)",
        'call.arguments["_advantages"]',
        "unsloth_4bit",
        "test_gradients_equal_the_plain_ones[importance-unsloth]",
    ),
    "stale_swap": (
        "models/weights.py",
        "parameter.copy_(weights[name])",
        "parameter.data.copy_(weights[name])",
        "unsloth_fp16",
        "test_sampling_follows_a_swapped_adapter[3]",
    ),
    "export_asks_the_hub": (
        "models/backends/gpu.py",
        '"_name_or_path", self.export_source()',
        '"_name_or_path", self.spec.model',
        "unsloth_fp16",
        "test_the_export_holds_the_adapter_and_needs_no_network",
    ),
    "frozen_student": (
        "models/backends/gpu.py",
        ".last_hidden_state",
        ".last_hidden_state * 0",
        "unsloth_recipe",
        "test_a_student_is_healed_in_full",
    ),
    "base_model_sampled": (
        "models/backends/vllm_sampler.py",
        "lora_request=adapter",
        "lora_request=None",
        "vllm_engine",
        "test_log_probabilities_follow_each_adapter[as_lora]",
    ),
    "stale_cache": (
        "models/backends/vllm_sampler.py",
        "{self._wake_count}-{self._slot}",
        "{self._wake_count}",
        "vllm_engine",
        "test_log_probabilities_follow_each_adapter[folded]",
    ),
    "no_seed": (
        "models/backends/vllm_sampler.py",
        "seed=request.seed",
        "seed=None",
        "vllm_engine",
        "test_seeds_repeat_and_draw_from_the_whole_distribution",
    ),
    "waves": (
        "models/backends/gpu_loading.py",
        "sequences + (sequences == _UNSLOTH_CHOOSES)",
        "sequences",
        "vllm_engine",
        "test_a_steps_requests_run_at_once",
    ),
    "engine_kept": (
        "models/backends/gpu_loading.py",
        "    _release_failed_engine()\n",
        "",
        "vllm_engine",
        "test_the_fallback_frees_an_engine_that_had_started_and_its_pools",
    ),
    "never_asleep": (
        "models/backends/vllm_sampler.py",
        "self._engine.sleep(level=1)",
        "pass",
        "vllm_recipe",
        "test_a_student_is_healed",
    ),
    "flashinfer_seen": (
        "models/backends/unsloth_import.py",
        "    _hide_flashinfer()\n",
        '    os.environ.setdefault("UNSLOTH_VLLM_NO_FLASHINFER", "1")\n',
        "vllm_engine",
        "test_vllm_never_learns_that_flashinfer_is_installed",
    ),
    "large_tiles": (
        "models/backends/unsloth_import.py",
        "    _fit_attention_tiles()\n",
        "",
        "kernels",
        "test_training_fits[t4]",
    ),
    "shut_down_asleep": (
        "models/backends/engine_lifetime.py",
        "model_executor.shutdown = lambda: None",
        "model_executor.shutdown",
        "vllm_exit",
        "test_a_process_ends_cleanly_with_its_engine_asleep[bench_worker]",
    ),
    "pools_released_asleep": (
        "models/backends/engine_lifetime.py",
        "(engine, allocator, *pools.values())",
        "(engine, allocator)",
        "vllm_exit",
        "test_a_process_ends_cleanly_with_its_engine_asleep[wake_fails]",
    ),
}


def mutated(name):
    """Return the text of the mutation's file, with the fault put in."""
    file, text, fault, *_ = MUTATIONS[name]
    source = (ROOT / "src/playtune" / file).read_text()
    assert source.count(text) == 1, f"{name} no longer fits {file}"
    return source.replace(text, fault)


def is_caught(name):
    from gpu_stack.run import run_check

    file, _, _, check, test = MUTATIONS[name]
    with tempfile.TemporaryDirectory() as folder:
        for part in ("src", "tests", "train", "envs", "rewards", "eval"):
            shutil.copytree(ROOT / part, Path(folder, part))
        shutil.copy(ROOT / "pyproject.toml", folder)
        Path(folder, "src/playtune", file).write_text(mutated(name))
        result = run_check(check, test=test, root=Path(folder))
    failed = result.seen.startswith("1 failed")  # An error in the set-up does not count.
    causes = re.findall(r"(?m)^E +(\S.{0,150})", result.log)
    cause = next((line for line in reversed(causes) if "Error" in line), "".join(causes[:1]))
    said = f"{check} fails: {cause}" if failed else f"NOT CAUGHT: {result.seen}\n{result.log}"
    print(f"{name} ({result.seconds:.0f} s): {said}", flush=True)
    return failed


def main(names):
    sys.path[:0] = [str(ROOT / "src"), str(ROOT / "tests")]  # run.sh has not set the path.
    from gpu_stack.run import workers

    if unknown := set(names) - set(MUTATIONS):
        return f"There is no mutation {min(unknown)}. Choose from: {', '.join(MUTATIONS)}"
    with workers() as pool:
        return int(not all(list(pool.map(is_caught, names or MUTATIONS))))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
