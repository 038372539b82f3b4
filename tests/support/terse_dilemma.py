"""The dilemma with both last moves as one token, since a tiny random model cannot read."""

from playtune.games import plugins


class Terse(plugins.load("game", "ipd").Dilemma):
    def news(self, pair):
        return {"CC": "p", "CD": "q", "DC": "r", "DD": "s"}[pair]
