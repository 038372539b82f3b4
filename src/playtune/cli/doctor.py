"""The `doctor` command."""

import argparse
import platform

from playtune.config.profiles import PROFILES, choose_profile
from playtune.errors import BadInput
from playtune.runs.directory import package_versions
from playtune.runs.terminal import show
from playtune.self_test.runner import self_test


def doctor(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="playtune doctor",
        description="Reports versions and, on a GPU, tests the stack on a tiny random model.",
    )
    parser.add_argument(
        "--sampler", choices=["vllm", "model"], help="test this one, in place of the profile's"
    )
    parser.add_argument("--cpu", action="store_true", help="test the CPU backend")
    options = parser.parse_args(arguments)

    show(f"{'python':14}{platform.python_version()}")
    for package, version in package_versions().items():
        show(f"{package:14}{version or 'not installed'}")
    profile, why = ("cpu", "as asked") if options.cpu else choose_profile()
    show(f"\nProfile: {profile} ({why}), with {PROFILES[profile]['model']}")
    if profile == "cpu" and not options.cpu:
        show("No self-test without a GPU; --cpu runs it on the CPU backend.")
        return
    sampler = options.sampler or PROFILES[profile].get("sampler", "vllm")
    failed = []
    for check in self_test(PROFILES[profile]["backend"], sampler):
        show(f"{'ok' if check.passed else 'FAILED':8}{check.name}: {check.seen}")
        if not check.passed:
            failed.append(check.name)
    if failed:
        raise BadInput(
            f"The self-test failed: {'; '.join(failed)}. "
            "Reinstall the pinned packages from requirements.txt."
        )
