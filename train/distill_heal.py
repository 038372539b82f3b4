"""Prunes a model, then distils the original into it. Or: --model PRUNED --teacher ORIGINAL."""

from playtune import Distill, Recipe, main

# Training starts on the teacher's answers. By half-way, it uses only the student's answers.
GOLD_FIRST = {"heal.gold_weight": 1, "heal.gold_decay": 2}
# ShortOPD (2026) used 250M tokens after pruning a quarter of Qwen3-4B. These settings use about
# 100M tokens after pruning a tenth.
ON_A_GPU = {
    **GOLD_FIRST,
    "prune_channels": 0.1,
    "max_answer_tokens": 768,
    "heal.steps": 1200,
    "heal.eval_every": 100,
    "heal.gold_matches": 8192,
}

recipe = Recipe(
    game="questions",
    stages=[Distill(name="heal", steps=120, groups=64, group_size=4, batch_size=64)],
    settings={"prune_channels": 0.25, "game.data": "openai/gsm8k:main", "final_games": 512},
    profiles={
        "smoke": {
            "game.data": "arithmetic",
            "max_answer_tokens": 8,
            "prune_channels": 0.75,
            "heal.group_size": 1,
        },
        "cpu": {
            **GOLD_FIRST,
            # A 135M model rambles when it gets an instruction. With examples, it answers in one
            # line.
            "game.data": "arithmetic",
            "game.instruction": "",
            "game.examples": 4,
            "max_answer_tokens": 20,
            "validation_games": 64,
            "final_games": 255,  # The final split has no more questions than this.
            "prune_channels": 0.33,
            "heal.steps": 24,
            "heal.learning_rate": 1e-3,
            "heal.warmup_steps": 2,
            "heal.anchor_weight": 0,
            "heal.groups": 16,
            "heal.group_size": 1,
            "heal.batch_size": 32,
        },
        "t4": {
            **ON_A_GPU,
            "model": "unsloth/Qwen3-1.7B",
            "prune_channels": 0.05,
            "heal.groups": 16,
            "heal.batch_size": 16,
        },
        **dict.fromkeys(("l40s", "a100"), ON_A_GPU),
    },
)

if __name__ == "__main__":
    main(recipe)
