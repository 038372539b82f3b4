"""Tries playtune against OpenEnv's own server, with environments that ship with OpenEnv.

python -m venv OE && OE/bin/pip install openenv==0.10.0 reasoning-gym==0.1.25
bash run.sh python tests/manual/openenv_server.py OE/bin/python CLONE_OF_OPENENV [--train]
"""

import argparse
import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import playtune
from playtune.games.conformance import check_conformance
from playtune.games.loading import load_guarded_game
from playtune.games.loop import ScriptedPlayer, play

SUMS = {
    "dataset_name": "chain_sum",
    "dataset_config": {"max_terms": 2, "max_digits": 2},
    "size": 1,
}


@contextmanager
def serving(name):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [given.python, "-m", "uvicorn", f"{name}.server.app:app", "--port", str(port)]
    quiet = {"GRADIO_ANALYTICS_ENABLED": "False", "HF_HUB_DISABLE_TELEMETRY": "1"}
    with subprocess.Popen(
        [*command, "--host", "127.0.0.1", "--log-level", "critical"],
        cwd=given.clone / "envs",
        env={"PATH": os.environ["PATH"], **quiet},
    ) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def scores(url, script, **options):
    game = load_guarded_game("openenv", {"url": url, **options}, 60)
    list(check_conformance(game))
    return [episode.score for episode in play(game, "final", range(8), [ScriptedPlayer(script)], 0)]


def stops(cause, *arguments, **options):
    try:
        scores(*arguments, **options)
    except playtune.TrainingStopped as stop:
        assert cause in str(stop), stop
        print(f"ok: {stop}")
    else:
        raise AssertionError(f"Nothing said {cause!r}.")


def walk(messages):
    return "RIGHT" if "x: 4" in messages[-1]["content"] else "down"


def add(messages):
    first, sign, second, _ = messages[-1]["content"].split()[-4:]
    return str(int(first) + int(sign + second))


def check():
    with serving("grid_world_env") as url:
        assert [round(score, 6) for score in scores(url, walk)] == [0.3] * 8
        print("ok: eight matches share one session, and the shortest walk scores 0.3")
    with serving("reasoning_gym_env") as url:
        stops("drops the seed", url, add)  # Without a dataset's name, its `reset` ignores the seed.
        assert scores(url, add, reset=SUMS) == [1] * 8
        print("ok: right sums score 1")
        stops("Check game.reset", url, add, reset={"dataset_name": "chain_sum"})
    stops("does not answer", url, add, reset=SUMS)
    with serving("echo_env") as url:
        call = '{"tool_name": "echo_message", "arguments": {"message": "a"}}'
        game = load_guarded_game("openenv", {"url": url, "max_turns": 2}, 60)
        [episode] = play(game, "train", [0], [ScriptedPlayer(lambda _: call)], 0)
        assert episode.valid and "echo_message" in episode.turns[0].messages[0]["content"]
        print("ok: a tool is listed, and can be called")


def train():
    with serving("reasoning_gym_env") as url:
        settings = {"game.url": url, "game.reset": SUMS, "max_answer_tokens": 24, "export": False}
        settings |= {"grpo.groups": 4, "grpo.steps": 40, "final_games": 256}
        playtune.train("openenv", profile="cpu", seed=given.seed, settings=settings)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=os.path.abspath)
    parser.add_argument("clone", type=Path)
    parser.add_argument("--train", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    train() if given.train else check()
