"""The `survey` command."""

import argparse
import math
import platform
import tempfile
from pathlib import Path

from playtune.cli.doctor import doctor_settings, require_passed
from playtune.cli.options import require_writable, user_path
from playtune.config.profiles import PROFILES, RANDOM_MODELS, choose_profile
from playtune.diagnostics.doctor.results import SHOWN_LOG_LINES
from playtune.diagnostics.survey.plan import CALLS, CHECKS, MINUTES
from playtune.diagnostics.survey.record import Record
from playtune.diagnostics.survey.runner import Call
from playtune.storage.directory import package_versions
from playtune.utils.errors import ConfigError, unknown
from playtune.utils.exits import Interrupts
from playtune.utils.terminal import duration, show


def survey(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments)
    for name in options.only:
        if name not in CHECKS:
            raise unknown("check", name, CHECKS)
    if not 0 < options.minutes < math.inf:
        raise ConfigError("--minutes must be a number above zero.")
    require_writable(options.json)
    profile, why = (options.profile, "as asked") if options.profile else choose_profile()
    if profile == "cpu" and not options.profile:
        raise ConfigError(
            "The survey is for a GPU, and none was found. To try the CPU backend, pass "
            "--profile cpu."
        )
    settings = doctor_settings(profile, is_full=True, model=options.model, sampler="model")
    names = [name for name in CHECKS if name in (options.only or CHECKS)]
    record = Record.open(options.json, {"profile": profile, "model": settings.model}, names)
    if not record.done:
        show(f"Call {len(record.calls) + 1}: profile {profile} ({why}), with {settings.model}\n")
        versions = {"python": platform.python_version(), **package_versions()}
        scratch = tempfile.TemporaryDirectory(prefix="playtune-survey-")
        with Interrupts().installed(), scratch as folder:
            call = Call(record, settings, Path(folder), 60 * options.minutes)
            call.run({"machine": why, "versions": versions})
    if not record.done:
        show(f"\nThe survey is not done yet. Keep {record.path}, and run the same command again.")
        return
    show("\nAll results:")
    for name, check in record.checks.items():
        show(check.line(name, SHOWN_LOG_LINES))
    show(
        f"\nThe survey is done. It took {duration(record.seconds)}, and its results are in "
        f"{record.path}."
    )
    show("To try a check again, name it with --only, and give --json a new file.")
    require_passed(record.checks)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="playtune survey",
        description="Runs doctor --full, the benchmark's workloads and a shortened v2_phase_all on "
        "random models. It needs neither vLLM nor a download. Repeat the command until "
        f"it says that the survey is done. That takes at most {CALLS} calls, unless one "
        "is interrupted.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--json",
        type=user_path,
        default=Path("survey.json"),
        metavar="FILE",
        help="the file of results, from which each call continues (default survey.json)",
    )
    parser.add_argument(
        "--profile",
        choices=list(PROFILES),
        help="the profile to test (default: chosen to fit the GPU)",
    )
    parser.add_argument(
        "--model",
        metavar="NAME_OR_PATH",
        help=f"the model for the checks that load one: {', '.join(RANDOM_MODELS)} or your own",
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
        default=MINUTES,
        metavar="N",
        help=f"the time limit of each call (default {MINUTES})",
    )
    return parser
