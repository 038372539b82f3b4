"""What a step logs, against worked examples."""

import math

import pytest
import torch

from helpers import read_lines
from playtune import GRPO
from playtune.models.samples import Sample
from playtune.pipeline.console import Goodput
from playtune.training.loss import needed_samples, policy_scalars
from playtune.utils.stopwatch import Stopwatch


def stage(**settings):
    return GRPO(name="test", rewards=["none"], **settings)


def logs(*values):
    return tuple(map(math.log, values))


def test_the_sampler_mismatch_of_a_worked_example():
    # The trainer's odds are a half, once and twice the sampler's.
    row = Sample((1,), (2, 3, 4), sampler_logprobs=logs(0.2, 0.2, 0.2))
    scalars = policy_scalars(stage(), 3, [row], [torch.tensor(logs(0.1, 0.2, 0.4))])
    found = [scalars[f"train/mismatch/{name}"] for name in ("kl", "k3_kl", "ess")]
    assert found == pytest.approx([0, 0.166667, 0.777778], abs=1e-6)


def test_clipping_and_kl_of_a_worked_example():
    same = {"old_logprobs": logs(0.1, 0.1), "reference_logprobs": logs(0.1, 0.1)}
    rows = [Sample((1,), (2, 3), 1.0, copies=2, **same), Sample((1,), (4, 5), -1.0, **same)]
    new = [torch.tensor(logs(0.2, 0.1)), torch.tensor(logs(0.05, 0.4))]  # ratios 2, 1; 0.5, 4
    k3 = [1 / ratio + math.log(ratio) - 1 for ratio in (2, 2, 0.5, 4)]
    assert policy_scalars(stage(), 10, rows, new) == pytest.approx(
        {
            "train/pg": (2 * (-1.28 - 1) + 0.8 + 4) / 10,
            "train/actor/pg_clipfrac": 3 / 10,
            "train/actor/pg_clipfrac_lower": 1 / 10,
            "train/actor/ppo_kl": -math.log(2 * 2 * 0.5 * 4) / 6,
            "train/kl": sum(k3) / 6,
        },
        abs=1e-6,
    )


def test_identical_rows_merge_and_idle_ones_go_unless_a_term_needs_them():
    advantages = {2: [1, 2, -1, 0], 3: [0.1, 0.2, -0.3], 4: [0]}
    rows = [Sample((1,), (token,), each) for token, own in advantages.items() for each in own]

    def kept(**settings):
        needed = needed_samples(stage(**settings), rows)
        return [(row.answer[0], row.copies, round(row.advantage, 2)) for row in needed]

    assert kept() == [(2, 4, 0.5)]
    assert kept(kl_weight=0.1) == [(2, 4, 0.5), (3, 3, 0), (4, 1, 0)]
    assert kept(updates_per_rollout=2) == [(2, 2, 1.5), (2, 1, -1), (3, 2, 0.15), (3, 1, -0.3)]


def test_a_moment_counts_for_the_innermost_part_only():
    watch = Stopwatch(iter([0, 1, 3, 7, 15, 31, 63]).__next__)
    with watch.part("games"), watch.part("sampling"):
        pass
    assert watch.lap() == {"other": 1 + 16, "games": 2 + 8, "sampling": 4}
    assert watch.lap() == {"other": 32}


def test_goodput_leaves_out_the_first_step_and_evaluations():
    goodput = Goodput(iter([100, 110, 110, 130, 160, 200]).__next__)
    for _ in range(2):
        with goodput.after_step():
            pass
    assert goodput.scalars() == {"goodput/time_to_first_step_s": 10, "goodput/step_fraction": 0.6}


def test_a_runs_parts_add_up_and_its_sampler_matches_its_trainer(smoke_run):
    for record in read_lines(smoke_run / "metrics.jsonl"):
        scalars, is_sft = record["scalars"], record["stage"] == "sft"
        parts = {name: value for name, value in scalars.items() if name.startswith("time/")}
        assert sum(parts.values()) == pytest.approx(scalars["step_time_ms"])
        samples = scalars["samples_per_sec"] * scalars["step_time_ms"] / 1000
        assert samples == pytest.approx(8 if is_sft else 16)
        idle = {"sampling", "games", "rewards", "reference"} if is_sft else set()
        assert {name for name in parts if not parts[name]} == {f"time/{each}_ms" for each in idle}
        assert 0.1 < scalars["memory/peak_gib"] < 20 and scalars["train/accepted"] == 1
        if not is_sft:
            assert scalars["train/mismatch/k3_kl"] < 1e-9
            assert scalars["train/mismatch/ess"] == pytest.approx(1)
