import pytest

from helpers import settings_for
from playtune.checks.preflight import opening_prompts
from playtune.games.loading import load_game
from playtune.utils.errors import ConfigError


def test_the_context_that_the_error_asks_for_fits_every_prompt(chat):
    game, roomy = load_game("portfolio", {}), settings_for("smoke")
    lengths = [len(prompt) for prompt in opening_prompts(game, "train", 20, chat, roomy)]
    assert lengths[0] < max(lengths)
    needed = max(lengths) + roomy.max_answer_tokens
    tight = roomy.model_copy(update={"context": roomy.max_answer_tokens + 1})
    with pytest.raises(ConfigError, match=f"context={needed} or more"):
        opening_prompts(game, "train", 20, chat, tight)
