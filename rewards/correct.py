"""1 if the final answer equals a dataset's answer, solution or ground_truth; otherwise 0."""

from playtune import ConfigError, Episode
from playtune.games import plugins

questions = plugins.load("game", "questions")
COLUMNS = ("ground_truth", "answer", "solution", "target", "completion")


def reward(episode: Episode) -> float:
    known = {name.casefold(): each for name, each in episode.columns.items()}
    reference = next((known[name] for name in COLUMNS if known.get(name) not in (None, "")), None)
    if not isinstance(reference, str | int | float):
        raise ConfigError(
            f"{episode.facts.get('row', 'The game')} has no text or number in a column called "
            f"{' or '.join(COLUMNS)}. Add one, or pass --rewards FILE.py::FUNCTION"
        )
    wanted = questions.final_text(str(reference))
    is_prose = all(each.isalpha() or each in " .,'-" for each in wanted)
    kinds = ["text"] if is_prose else ["text", "expression"]
    checks = ["number"] if questions.is_one_number(wanted) else kinds
    return float(any(questions.judge(episode.text, str(reference), each)[1] for each in checks))
