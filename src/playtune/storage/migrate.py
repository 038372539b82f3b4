"""Converts what earlier releases stored to the current format.

No other module knows the older formats. To change a stored format, raise `FORMAT`, and add a
function that converts the previous format to both `_CONFIG_FROM` and `_STATE_FROM`.
"""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from playtune.games import plugins
from playtune.games.reward_specs import RewardSpec
from playtune.utils.errors import ConfigError

FORMAT = 2
"""The format of config.json and of a checkpoint."""

Document = dict[str, Any]

# Format 1 may lack these settings. The values reproduce the behaviour of its releases.
_MISSING_FROM_1: dict[str, Document] = {
    "run": {
        "frozen": None,
        "max_num_seqs": None,
        "unsloth_loss": False,
        "roll_back": False,
        "thinking": False,
        "score_rewards": None,
        "chat_template": None,
        "group_rows": False,
        "drafts": False,
    },
    "sft": {"keep_leaked": True, "keep_reasoning": False, "teacher": None},
    "grpo": {
        "importance_cap": 0,
        "overlong_tokens": 0,
        "overlong_penalty": 1.0,
        "replay_share": 0.0,
        "end_when_flat": False,
        "kl_renew_every": 0,
        "optimizer": "adamw",
        "momentum": 0.9,
        "legal_moves": "off",
        "playouts": 0,
    },
    "distill": {},
    "checks": dict.fromkeys(
        ("leaked_traces", "warm_start", "flat_score", "lost_stage", "failed_reward"), "warn"
    )
    | {"verdict": "stop"},
}
# Format 1 stores no versions of bundled files. This table gives each file's kind and version, keyed
# by the start of its hash.
_BUNDLED_IN_1: dict[str, tuple[plugins.Kind, int]] = {
    "bd7446274ebc": ("game", 1),  # dataset
    "225af974422a": ("game", 1),  # ipd
    "d791d67eee38": ("game", 1),  # mixture
    "203c990ec537": ("game", 1),  # openspiel
    "00a37fc7b075": ("game", 1),  # portfolio
    "5fa5dd7e25b2": ("game", 1),  # portfolio
    "12ab4c01a6b6": ("game", 1),  # questions
    "163c01c3d05f": ("game", 2),  # questions
    "4110d85ed23f": ("game", 1),  # reasoning_gym
    "19d917c3973d": ("game", 1),  # split_no_comm
    "350b2b8ceb90": ("game", 1),  # symbols
    "367c7509bf0c": ("game", 1),  # textarena
    "ac960b0d860c": ("game", 1),  # trust_and_split
    "c8afa352e76a": ("game", 1),  # trust_and_split
    "3e7647644c0b": ("reward", 1),  # carbon
    "87b3c38c9060": ("reward", 1),  # correct
    "0cf3c3a3c1e8": ("reward", 1),  # drawdown
    "8ea9dff7b356": ("reward", 1),  # format
    "094af69721bc": ("reward", 1),  # judge
    "2fae0d7a0824": ("reward", 1),  # payoffs
    "2992e7a535e3": ("reward", 1),  # regret
    "a4365b61a6fa": ("reward", 1),  # sharpe
    "a4e97a71f456": ("recipe", 1),  # calculator, which holds its game
}


def _config_from_1(config: Document) -> Document:
    settings = _MISSING_FROM_1["run"] | config["settings"]
    settings["checks"] = _MISSING_FROM_1["checks"] | settings["checks"]
    settings["stages"] = [_MISSING_FROM_1[stage["kind"]] | stage for stage in settings["stages"]]
    settings.pop("defaults_version", None)
    for holder, key in [
        (settings, "score_rewards"),
        *((stage, "rewards") for stage in settings["stages"]),
    ]:
        if holder.get(key):  # Format 1 stored rewards as the user typed them.
            holder[key] = [str(RewardSpec.parse(text)) for text in holder[key]]
    # The run's adapter was trained on boards shown as a grid.
    if settings["game_file"] == "openspiel":
        settings["game"] = {"board": "grid", "evaluate_against": ["random"]} | settings["game"]
    if settings["export_precision"] == "16bit" and "export_precision" not in dict(config["flags"]):
        settings["export_precision"] = "auto"  # Format 1's default could round the training away.
    bundled = {
        path: _BUNDLED_IN_1[digest[:12]]
        for path, digest in config["fingerprints"].items()
        if digest[:12] in _BUNDLED_IN_1
    }
    fingerprints = dict(config["fingerprints"])
    if any(_was_retyped_in_1(settings["game"].get(name)) for name in ("data", "test_data")):
        fingerprints |= {name: None for name in fingerprints if name.startswith("the dataset")}
    changed = {"settings": settings, "fingerprints": fingerprints, "bundled": bundled}
    return config | changed | {"library": None}


def _was_retyped_in_1(data: object) -> bool:
    """Return whether format 1 changed the types of this data's rows before hashing them.

    It did so for a folder and for a large JSON file.
    """
    path = Path(data).expanduser() if isinstance(data, str) else None
    if not path or not path.exists():
        return False
    return path.is_dir() or (".json" in path.suffix and path.stat().st_size > 32 * 2**20)


def _state_from_1(state: Document) -> Document:
    for trainer in filter(None, (state["trainer"], state.get("last_trainer"))):
        trainer.setdefault("trees", None)
        if "cast" in trainer:
            trainer["auxiliary"] = {"replay": {}} | trainer.pop("cast")
        if "auxiliary" in trainer:
            trainer["auxiliary"].setdefault("drafting", {"answers": (), "is_faster": None})
    if "drought" in (groups := state["watchdog"].get("groups", {})):
        groups["flat_streak"] = groups.pop("drought")
    state["results"] = migrate_results(state["results"])
    return state


def migrate_results(results: Document) -> Document:
    """Return the results in the current format, which stores the verdict inside `final`."""
    if not (final := results.get("final")) or "reason" in final:
        return results
    reason = "An earlier release gave this verdict, by its own rule."
    for game in final.get("games", {}).values():
        game["reason"] = reason
    added = {"verdict": results["verdict"], "reason": reason, "looks": 1}
    return results | {"final": final | added}


def seen_digest_in_1(messages: Sequence[Mapping[str, str]]) -> str:
    """Return the hash that format 1 kept in seen.jsonl. A hash cannot be converted."""
    text = json.dumps([(message["role"], message["content"].split()) for message in messages])
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


_CONFIG_FROM: dict[int, Callable[[Document], Document]] = {1: _config_from_1}
_STATE_FROM: dict[int, Callable[[Document], Document]] = {1: _state_from_1}


def require_known_format(path: Path, stored: object, latest: int = FORMAT) -> None:
    if stored not in range(1, latest + 1):
        raise ConfigError(
            f"{path} has format {stored}, but this release reads formats up to {latest}. Upgrade "
            "playtune."
        )


def migrate_config(config: Document) -> Document:
    """Return a config.json in the current format, with two more keys.

    `is_upgraded` says whether another release wrote it. `rescored` has a sentence for each of the
    run's bundled games and rewards that has a new version.
    """
    for stored in range(config["format"], FORMAT):
        config = _CONFIG_FROM[stored](config)
    is_upgraded = config["library"] != plugins.library_fingerprint()
    fingerprints, rescored = dict(config["fingerprints"]), []
    # Within one release, a bundled file differs only if the user has edited it. After an upgrade,
    # the current file's hash replaces the stored one, and the version says whether it scores alike.
    for path, (kind, version) in config["bundled"].items() if is_upgraded else ():
        if current_file := plugins.bundled(kind).get(name := Path(path).stem):
            fingerprints[path] = plugins.fingerprint(current_file)
            if (current_version := plugins.version_of(current_file)) != version:
                rescored.append(
                    f"the {kind} {name} was version {version} and is now {current_version}"
                )
                # Such a recipe generates its own rows.
                if kind == "recipe" and "the dataset" in fingerprints:
                    fingerprints["the dataset"] = None
    return config | {"fingerprints": fingerprints, "is_upgraded": is_upgraded, "rescored": rescored}


def migrate_state(state: Document, stored_format: int) -> Document:
    """Return the contents of a checkpoint's state.pt in the current format."""
    for stored in range(stored_format, FORMAT):
        state = _STATE_FROM[stored](state)
    return state
