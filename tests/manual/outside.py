"""Tries every TextArena game and reasoning-gym task, and compares with the lists that we ship.

    bash run.sh python tests/manual/outside.py textarena     # or: reasoning_gym

Each is tried in two processes with different hash seeds, since a resumed run is another process.
"""

import hashlib
import importlib
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

from playtune.games import plugins
from playtune.games.conformance import check_conformance, odd_player
from playtune.games.loading import load_guarded_game
from playtune.games.loop import ScriptedPlayer, play
from playtune.utils.time_limit import TimedOut, time_limit

SECONDS = 60  # a preflight checks conformance too
MARK = "zq_model_text"
PROGRAMS = [
    f"{MARK}(1)",
    f"[{MARK}(1)]",
    f"<answer>[[{MARK}]]</answer>",
    f"<answer>1+{MARK}</answer>",
]


def module(game, name):
    return importlib.import_module(f"{plugins.load('game', game).__name__}.{name}")


def evaluated(game):
    """Whether an answer is compiled to be run. `literal_eval` only parses it."""
    compiled, is_on = [], [True]

    def audit(event, arguments):
        if (
            is_on
            and event == "exec"
            and MARK in repr((arguments[0].co_names, arguments[0].co_consts))
        ):
            compiled.append(event)

    sys.addaudithook(audit)
    for text in PROGRAMS:
        play(game, "train", range(2), [ScriptedPlayer(lambda _, text=text: text)] * game.seats, 0)
    is_on.clear()
    return bool(compiled)


def tried(name, options, is_first):
    """A digest of some matches, or why it does not work."""
    print(*options.values(), result := _tried(name, options, is_first), file=sys.stderr)
    return result


def _tried(name, options, is_first):
    try:
        with time_limit(SECONDS):
            game = load_guarded_game(name, options, 0)
            if is_first:
                list(check_conformance(game))
                if evaluated(game):
                    return "fails: it runs the answer"
                junk = [ScriptedPlayer(lambda _: "zq")]
                if game.seats == 1 and all(
                    e.score >= 1 for e in play(game, "train", range(4), junk, 0)
                ):
                    return "fails: junk has the full score"
            played = play(game, "final", range(4), [odd_player(game, 0, 200)] * game.seats, 0)
    except (Exception, SystemExit, TimedOut) as error:
        return f"fails: {str(error).partition('failed: ')[2] or error!s:.170}"
    return hashlib.sha256(repr([(e.turns, e.score) for e in played]).encode()).hexdigest()


def textarena(earlier):
    game, found, classes = module("textarena", "game"), {}, {}
    for name, spec in game.registry().items():
        if name.endswith("-train") and (
            name.endswith("-v0-train") or spec.entry_point not in classes
        ):
            classes[spec.entry_point] = name.removesuffix("-train")
    root = Path(importlib.util.find_spec("textarena").origin).parents[1]
    for entry, name in classes.items():
        folder = root.joinpath(*entry.split(":")[0].split(".")[:3])
        source = "".join(each.read_text() for each in folder.rglob("*.py"))
        if any(word in source for word in ("nltk", "OpenRouter", "EnglishDictionary")):
            found[name] = ["fails: it needs the network", "plain"]
            continue
        if earlier and earlier[name][0].startswith("fails"):
            found[name] = earlier[name]
            continue
        ways = (
            ["choices"] * _lists_moves(game, name) + ["random"] + ["plain"] * _is_solo(game, name)
        )
        for way in [earlier[name][1]] if earlier else ways:
            game.WITH_CHOICES = [name] * (way == "choices")
            game.WITH_RANDOM = [name] * (way != "plain")
            found[name] = [tried("textarena", {"id": name, "unlisted": True}, not earlier), way]
            if not found[name][0].startswith("fails"):
                break
    return found


def _lists_moves(game, name):
    game.WITH_CHOICES = [name]
    try:
        return bool(game.TextArena(id=name, unlisted=True).match("train", 0).begin().choices)
    except (Exception, SystemExit):
        return False


def _is_solo(game, name):
    try:
        return game.fewest_seats(name) == 1
    except (Exception, SystemExit):
        return False


def reasoning_gym(earlier):
    from reasoning_gym.factory import DATASETS

    module("reasoning_gym", "game").CHOICES = names = sorted(DATASETS)
    return {
        name: earlier[name]
        if earlier and earlier[name][0].startswith("fails")
        else [tried("reasoning_gym", {"task": name}, not earlier), "plain"]
        for name in names
    }


def in_a_process(kind, hash_seed, earlier):
    reply = subprocess.run(
        [sys.executable, "-P", __file__, kind, json.dumps(earlier)],
        env=os.environ | {"PYTHONHASHSEED": str(hash_seed)},
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(reply.stdout.splitlines()[-1])


if __name__ == "__main__":
    kind, *given = sys.argv[1:]
    if given:
        found = globals()[kind](json.loads(given[0]))
        print(f"\n{json.dumps(found)}", file=sys.__stdout__, flush=True)
        sys.exit()
    first = in_a_process(kind, 1, None)
    second, working = in_a_process(kind, 2, first), {"choices": [], "random": [], "plain": []}
    for name, (result, way) in first.items():
        if result.startswith("fails") or result != second[name][0]:
            print(name, result if result.startswith("fails") else "fails: it differs by process")
        else:
            working[way].append(name)
    count = sum(map(len, working.values()))
    print(f"{count} of {len(first)} work.")
    for way, names in working.items():
        print(f"{way}: {' '.join(names)}")
    # A faster machine may find more.
    sys.exit(not {*plugins.load("game", kind).CHOICES} <= set().union(*working.values()))
