"""The `export` command."""

import argparse
from pathlib import Path

from playtune.cli.options import add_trust_code, user_path
from playtune.config.settings import Settings
from playtune.games.loaded import LoadedGame
from playtune.games.loading import load_guarded_game
from playtune.games.types import MOST_SEATS
from playtune.pipeline.gguf import TOLERANCES, LlamaCpp, export_gguf
from playtune.pipeline.stored_export import export_stored
from playtune.pipeline.targets import stored_settings
from playtune.plan import Plan
from playtune.storage.directory import RunDirectory, Selection
from playtune.storage.documents import read_summary
from playtune.storage.trust import guarding_run_code
from playtune.utils.errors import ConfigError, unknown


def export_run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="playtune export",
        description="Writes and verifies a run's final_merged/, or merges another of its adapters.",
    )
    parser.add_argument("run", type=user_path, metavar="RUN", help="the run directory")
    parser.add_argument(
        "--precision",
        choices=["auto", "16bit", "fp32"],
        help="the precision of the weights (default: the run's export_precision)",
    )
    parser.add_argument(
        "--stage", metavar="NAME", help="export the adapter of this stage, or `best`"
    )
    parser.add_argument(
        "--seat",
        type=int,
        choices=range(MOST_SEATS),
        default=0,
        metavar="N",
        help="export this seat's adapter, if each seat has one (default 0)",
    )
    parser.add_argument(
        "--format",
        choices=["merged", "gguf"],
        default="merged",
        help="gguf converts the merged model, and writes a Modelfile for Ollama (default merged)",
    )
    parser.add_argument(
        "--gguf-type", choices=list(TOLERANCES), help="the type of the GGUF weights (default f16)"
    )
    parser.add_argument(
        "--llama-cpp",
        type=user_path,
        metavar="DIR",
        help="the folder of a llama.cpp checkout (default: $LLAMA_CPP)",
    )
    add_trust_code(parser)
    options = parser.parse_args(arguments)
    if options.format != "gguf" and (options.gguf_type or options.llama_cpp):
        raise ConfigError("--gguf-type and --llama-cpp need --format gguf.")
    precision = {"export_precision": options.precision} if options.precision else {}
    changes = precision | {"adapter": None, "sampler": "model"}
    settings = stored_settings(options.run).model_copy(update=changes)
    if options.stage is not None:
        _require_adapter(options.run, options.stage, settings)
    llama = LlamaCpp.find(options.llama_cpp) if options.format == "gguf" else None
    selection = Selection(options.stage, options.seat)
    merged, summary = options.run / selection.folder, read_summary(options.run)
    is_merged = merged.is_dir() and summary.get("export") and not (selection.name or precision)
    # Converting an existing merged model needs no game. That matters if the game was an object in a
    # notebook, which cannot be loaded here.
    with guarding_run_code([options.run], options.trust_code):
        plan = None if llama and is_merged else Plan(settings, _game(settings), [])
    with RunDirectory.claim(options.run, settings.recipe, resume=True) as directory:
        if plan:
            export_stored(plan, directory, selection)
        if llama:
            export_gguf(llama, selection, options.gguf_type or "f16", settings, directory)


def _game(settings: Settings) -> LoadedGame:
    source, timeout = settings.game_file, settings.code_timeout
    return load_guarded_game(source, settings.game, timeout, None, settings.scoring_rewards)


def _require_adapter(run: Path, stage: str, settings: Settings) -> None:
    saved = [folder.name for folder in run.glob("adapters/*")]
    if stage not in saved:
        raise unknown("stage with an adapter", stage, saved)
    if not settings.has_lora:
        raise ConfigError(
            f"{run / 'adapters' / stage} is already a full model, so it needs no export."
        )
