"""A user's game, any part of which a test can replace."""

GAME = """\
import numpy, sys, time
from playtune import Control, Game, Match, Outcome, Step
ASK = [{{"role": "user", "content": "?"}}]
def end(**fields): return Step(outcomes={{0: Outcome(**fields)}})
class Round(Match):
    def begin(self): return {begin}
    def step(self, moves): return {step}
class Mine(Game):
    def model_post_init(self, _): {setup}
    def match(self, split, seed): return {match}
    def demonstration(self, seed): return {demonstration}
    def controls(self): return {controls}
    def metrics(self, episodes): return {metrics}
"""
SOUND = {
    "begin": "Step({0: ASK})",
    "step": "end(score=numpy.float32(2), valid=numpy.True_)",
    "setup": "pass",
    "match": "Round()",
    "demonstration": "[*ASK, {'role': 'assistant', 'content': '12'}]",
    "controls": "[Control('60-40 mix', lambda _: 'a')]",
    "metrics": "{'count': len(episodes)}",
}


def write_game(folder, **parts):
    (folder / "mine.py").write_text(GAME.format(**SOUND | parts))
    return str(folder / "mine.py")
