"""The recipe in which the model writes code."""

import playtune
from playtune.games import plugins
from playtune.sandbox.testing import pass_tests


def test_its_problems_can_be_solved_and_none_is_in_the_warm_start():
    recipe = plugins.load("recipe", "write_functions")
    parts = [
        (keep, recipe.CHANGES[n % 10], recipe.SUMMARIES[n % 9])
        for n, keep in enumerate(recipe.FILTERS)
    ]
    rows = [recipe.problem(*each) for each in parts]
    solutions = [recipe.trace(*each)["completion"] for each in parts]
    assert all(pass_tests(solutions, rows, 5, 512))
    assert not any(pass_tests(solutions[::-1], rows, 5, 512))
    assert {row["prompt"] for row in recipe.traces}.isdisjoint(
        row["prompt"] for row in recipe.problems
    )


def test_it_runs_on_the_tiny_model(tmp_path):
    settings = {"export": False, "final_games": 8, "validation_games": 0, "solve.steps": 1}
    run = playtune.train("write_functions", profile="smoke", out=tmp_path, settings=settings)
    assert run.summary["status"] == "finished"
    assert run.episodes().text.str.startswith("def f(xs):").all()
