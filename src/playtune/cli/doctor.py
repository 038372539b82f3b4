"""The `doctor` command."""

import argparse
import platform
import tempfile
from collections.abc import Mapping
from pathlib import Path

from playtune.cli.options import add_json, require_writable
from playtune.config.profiles import PROFILES, RANDOM_MODELS, TINY_MODEL, choose_profile
from playtune.config.recipe import load_recipe
from playtune.config.resolve import resolve
from playtune.config.settings import GRPO, Settings
from playtune.diagnostics.doctor.process import Clock
from playtune.diagnostics.doctor.results import SHOWN_LOG_LINES, Check, write_checks
from playtune.diagnostics.doctor.runner import FULL, QUICK, SelfTest
from playtune.storage.directory import package_versions
from playtune.utils.errors import ConfigError, unknown
from playtune.utils.exits import Interrupts
from playtune.utils.terminal import show

_LARGE_MODEL = "random-qwen3-4b"
_SMALL = {"context": 640, "max_answer_tokens": 32, "token_budget": 1024}


def doctor(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments)
    names: tuple[str, ...] = FULL if options.full else QUICK
    for name in options.only:
        if name not in names:
            raise unknown("check" if options.full else "check without --full", name, names)
    if not options.minutes > 0:
        raise ConfigError("--minutes must be above zero.")
    if options.json:
        require_writable(options.json)
    names = tuple(name for name in names if name in (options.only or names))
    versions = {"python": platform.python_version(), **package_versions()}
    for package, version in versions.items():
        show(f"{package:14}{version or 'not installed'}")
    profile, why = (options.profile, "as asked") if options.profile else choose_profile()
    show(f"\nProfile: {profile} ({why}), with {PROFILES[profile]['model']}")
    settings = doctor_settings(profile, options.full, options.model, options.sampler)
    context = {"versions": versions, "profile": profile, "machine": why, "model": settings.model}
    checks = {name: Check(None, "it was not reached") for name in names}

    def store() -> None:
        if options.json:
            write_checks(options.json, checks, **context)

    if profile == "cpu" and not options.profile:
        show(reason := "No self-test without a GPU. Pass --cpu to test the CPU backend.")
        checks = dict.fromkeys(names, Check(None, reason))
        store()
        return
    show(f"Checking the {settings.backend.upper()} backend on {settings.model}\n")
    with Interrupts().installed(), tempfile.TemporaryDirectory(prefix="playtune-doctor-") as folder:
        store()
        test = SelfTest(settings, Path(folder), Clock(60 * options.minutes))
        for name, check in test.run(names):
            checks[name] = check
            show(check.line(name, SHOWN_LOG_LINES))
            store()
    require_passed(checks)


def require_passed(checks: Mapping[str, Check]) -> None:
    if failed := [name for name, check in checks.items() if check.passed is False]:
        raise ConfigError(
            f"These checks failed: {', '.join(failed)}. If the lines above suggest no fix, "
            "reinstall the packages in requirements.txt, or paste all of this output into a bug "
            "report."
        )


def doctor_settings(
    profile: str, is_full: bool, model: str | None, sampler: str | None
) -> Settings:
    is_large = is_full and PROFILES[profile]["backend"] == "gpu"
    flags = {"model": model or (_LARGE_MODEL if is_large else TINY_MODEL)}
    flags |= {"sampler": sampler} if sampler else {}
    sizes = _SMALL if flags["model"] == TINY_MODEL else {}
    recipe = load_recipe("v2_phase_all")
    settings = resolve(recipe, "doctor", profile, [*flags.items(), *sizes.items()])
    requests = max(
        stage.groups * stage.group_size for stage in settings.stages if isinstance(stage, GRPO)
    )
    return settings.model_copy(update={"max_num_seqs": requests})


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="playtune doctor",
        description="Prints the package versions. On a GPU, it also tests those packages on a tiny "
        "random model. It downloads nothing.",
    )
    parser.add_argument(
        "--full",
        action="store_true",
        help="also test memory, speed, resuming and learning; on a GPU, use a model of the "
        "size of Qwen3-4B",
    )
    add_json(parser)
    parser.add_argument(
        "--sampler", choices=["vllm", "model"], help="test this sampler in place of the profile's"
    )
    profile_options = parser.add_mutually_exclusive_group()
    profile_options.add_argument(
        "--cpu", dest="profile", action="store_const", const="cpu", help="test the CPU backend"
    )
    profile_options.add_argument(
        "--profile",
        choices=list(PROFILES),
        help="the profile to test (default: chosen to fit the GPU)",
    )
    parser.add_argument(
        "--model",
        metavar="NAME_OR_PATH",
        help=f"the model to test: {', '.join(RANDOM_MODELS)} or your own",
    )
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="CHECK",
        help="run only this check; may be repeated",
    )
    parser.add_argument(
        "--minutes",
        type=float,
        default=9.5,
        metavar="N",
        help="the time limit; checks that remain after it are skipped (default 9.5)",
    )
    return parser
