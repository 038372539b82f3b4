"""The `ask` command."""

import tempfile
from pathlib import Path

from playtune.backends import import_stack, load_backend
from playtune.cli.evaluate import SUBJECT, order_to_play, subject_parser
from playtune.errors import BadInput
from playtune.games.loop import Decision
from playtune.runs.plan import make_plan
from playtune.runs.subjects import find_subject
from playtune.runs.terminal import show

_MOST_CHARACTERS = 100_000


def ask(arguments: list[str]) -> None:
    parser = subject_parser("ask", "Prints a model's answer, and the action that the game reads.")
    parser.add_argument("subject", metavar="RUN_OR_MODEL", help=SUBJECT)
    parser.add_argument("texts", nargs="+", metavar="TEXT", help="a headline or a question, quoted")
    options = parser.parse_args(arguments)
    if not all(0 < len(text.strip()) <= _MOST_CHARACTERS for text in options.texts):
        raise BadInput(f"Give a text of 1 to {_MOST_CHARACTERS:,} characters, in quotes.")
    subject = find_subject(options.subject)
    # vLLM would take minutes to start, for one answer.
    options.set.insert(0, "sampler=model")
    plan = make_plan(order_to_play(subject, [subject], options, None).settings)
    texts = [text.encode(errors="replace").decode() for text in options.texts]
    decisions = [Decision(plan.game.pose(text), plan.settings.seed) for text in texts]
    with tempfile.TemporaryDirectory(prefix="playtune-ask-") as scratch:
        import_stack(plan.settings, Path(scratch))
        backend = load_backend(plan.settings, Path(scratch))
        with backend.player(plan.settings.eval_temperature) as player:
            turns = player.answer(decisions)
    for text, turn in zip(texts, turns, strict=True):
        assert turn
        show(f"\n> {text}\n\n{turn.text}{' [cut off]' * turn.truncated}")
        if action := plan.game.interpret(turn.text):
            show(f"\nAction: {action}")
