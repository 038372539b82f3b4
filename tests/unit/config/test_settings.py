import inspect
import json

import pytest

from helpers import ROOT, run_cli, run_python, settings_for
from playtune import GRPO, Recipe
from playtune.config import profiles, trl_names
from playtune.config.adapters import adapter_warning
from playtune.config.resolve import resolve
from playtune.config.settings import STAGE_TYPES, Settings
from playtune.utils.errors import ConfigError


@pytest.mark.parametrize("profile", ["t4", "l40s", "a100"])
def test_gpu_profiles_follow_the_reference_curriculum(profile):
    settings = settings_for(profile)
    assert (settings.model, settings.lora_rank) == ("unsloth/Qwen3-4B-Instruct-2507", 16)
    assert [stage.steps for stage in settings.stages] == [150, 50, 100, 80]
    assert [stage.game["quarters"] for stage in settings.stages[1:]] == [4, 8, 12]
    assert settings.max_answer_tokens == 400
    assert all(stage.groups >= 8 and stage.eval_every for stage in settings.stages[1:])


def test_the_recipe_beats_the_profile_and_flags_beat_both():
    stages = [GRPO(name="a", rewards=["format"], groups=3), GRPO(name="b", rewards=["format"])]
    recipe = Recipe(game="portfolio", stages=stages, profiles={"a100": {"a.groups": 5}})

    def groups(profile, *flags):
        return [stage.groups for stage in resolve(recipe, "mine", profile, flags).stages]

    assert groups("l40s") == [3, 18]
    assert groups("a100") == [5, 36]
    assert groups("smoke") == [4, 4]
    assert groups("a100", ("grpo.groups", 7), ("b.groups", 9)) == [7, 9]


@pytest.mark.parametrize("profile", profiles.PROFILES)
def test_one_stage_recipes_are_the_curriculums_own_stages(profile):
    for stage in settings_for(profile).stages:
        assert settings_for(profile, f"v2_{stage.name}").stages == (stage,)


def test_rewards_are_replaced_or_edited():
    def rewards(text):
        stages = settings_for(**{"grpo.rewards": text}).stages[1:]
        return [list(map(str, stage.rewards)) for stage in stages]

    assert rewards("format, c.py:2") == [["format", "c.py:2"]] * 3
    assert rewards("-carbon,-sharpe,+regret:2") == [
        ["format", "regret:2"],
        ["format", "drawdown", "regret:2"],
        ["format", "drawdown", "regret:2"],
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--set lora_rnak=8", "Did you mean lora_rank?"),
        ("--set learning_rate=1", "grpo.learning_rate"),
        ("--set grpo.beta=0.1", "Use grpo.kl_weight in"),
        ("--set num_generations=4", "Use grpo.group_size in"),
        ("--set max_steps=4", "Use sft.steps or grpo.steps in"),
        ("--set phase2.max_completion_length=9", "Use the run's max_answer_tokens in"),
        ("--set sft.per_device_train_batch_size=4", "Use sft.batch_size in"),
        ("--set grpo.top_p=0.9", "by the temperature alone"),
        ("--set grpo.seed=1", "a setting of the whole run"),
        ("--set game.quartres=8", "Did you mean game.quarters?"),
        ("--set phase1.game.quarters=2", "game.quarters cannot be 2"),
        ("--set game.kinds=pandemic,zombies", "oil_supply_cut"),
        ("--set grpo.group_size=1", "phase1.group_size cannot be 1"),
        ("--set sft.learning_rate=NaN", "finite"),
        ("--set grpo.temperature=1e-50", "temperature cannot be 1e-50"),
        ("--set eval_temperature=1e-50", "give 0 for greedy"),
        ("--set seed", "KEY=VALUE"),
        ("--set context=16", "Raise context"),
        ("--set sft.steps=200000", "over 1,000,000"),
        ("--traces=", "sft.traces cannot be ''"),
        ("--adapter=", "adapter cannot be ''"),
        ("--traces a --traces b", "given twice"),
        ("--traces ~nobody.jsonl", "no file at"),
        ("--model ./nowhere", "no model at ./nowhere"),
        ("--rewards -carbon --rewards -carbon", "Unknown reward to remove 'carbon'"),
        ("--steps many", "steps cannot be 'many'"),
        ("--rewards regert", "Did you mean regret?"),
        ("--rewards -carbn", "Did you mean carbon?"),
        ("--rewards -carbon,regret", "every reward a + or - sign"),
        ("--rewards regret:x", "is not a reward"),
        ("--rewards regret,regret", "Two rewards"),
        ("--rewards nowhere.py", "no reward file"),
        ("--traces nowhere.jsonl", "no file at"),
        ("--adapter nowhere", "adapter_config.json"),
    ],
)
def test_bad_options_are_explained_before_anything_is_written(tmp_path, capsys, arguments, message):
    out = tmp_path / "run"
    assert run_cli("v2_phase_all", "--profile", "smoke", "--out", out, *arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert not out.exists()


def test_an_adapter_brings_its_shape_unless_it_is_scaled_in_another_way(tmp_path):
    config = {"base_model_name_or_path": "some/model", "r": 8, "lora_alpha": 4}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    settings = settings_for("l40s", adapter=str(tmp_path))
    assert (settings.model, settings.lora_rank, settings.lora_alpha) == ("some/model", 8, 4)
    assert settings_for("l40s", adapter=str(tmp_path), model="my/copy").model == "my/copy"
    with pytest.raises(ConfigError, match="trained with lora_alpha=4"):
        settings_for("l40s", adapter=str(tmp_path), lora_alpha=64)
    (tmp_path / "adapter_config.json").write_text(json.dumps(config | {"use_rslora": True}))
    with pytest.raises(ConfigError, match="not plain LoRA, since it has use_rslora=True"):
        settings_for("l40s", adapter=str(tmp_path))


def test_an_adapter_from_another_profile_gets_a_warning(smoke_run):
    adapter = str(smoke_run / "adapters/sft")
    assert adapter_warning(settings_for("smoke", adapter=adapter)) is None
    assert "under the profile smoke" in adapter_warning(settings_for("l40s", adapter=adapter))


def test_adding_a_reward_never_drops_another_of_its_name():
    stage = settings_for(**{"grpo.rewards": "+mine/regret.py"}).stages[1]
    assert list(map(str, stage.rewards)) == ["format", "regret", "mine/regret.py"]


@pytest.mark.parametrize("slip", ["stages=SFT()", "stages=[SFT]", "stages=[], profiles={'cpu': 1}"])
def test_a_slip_in_a_recipe_is_named_by_its_line(tmp_path, capsys, slip):
    (tmp_path / "r.py").write_text(f"from playtune import *\nrecipe = Recipe(game='x', {slip})")
    assert run_cli(tmp_path / "r.py") == 2
    assert "r.py, line 2" in capsys.readouterr().err


def test_errors_and_help_need_no_heavy_import(tmp_path):
    script = (
        f"import sys; sys.path.append({str(ROOT / 'tests/support')!r})\n"
        "from helpers import run_cli\n"
        "statuses = [run_cli('list'), run_cli('v2_phase_all', '--help'), run_cli('v2_phase'),\n"
        "            run_cli('v2_phase_all', '--rewards', 'none'), run_cli('bench', '--help'),\n"
        "            run_cli('bench', '--set', 'token_budget=0')]\n"
        "print(statuses, {'torch', 'transformers', 'scipy'} & sys.modules.keys())"
    )
    assert run_python("-c", script, cwd=tmp_path).endswith("[0, 0, 2, 2, 0, 2] set()\n")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def install(*cards, visible="0"):
        lines = [f"GPU-{index}, {card}" for index, card in enumerate(cards)]
        script = "printf '%s\\n' header " + " ".join(map(repr, lines)) if cards else "exit 9"
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(profiles, "_PCI_DEVICES", tmp_path)
    return install


@pytest.mark.parametrize(
    ("card", "profile"),
    [
        ("Tesla T4, 15360, 7.5", "t4"),
        ("Tesla V100, 32768, 7.0", "t4"),
        ("NVIDIA RTX A4000, 16376, 8.6", "t4"),
        ("NVIDIA L4, 23034, 8.9", "l40s"),
        ("NVIDIA A100-SXM4-40GB, 40960, 8.0", "l40s"),
        ("NVIDIA L40S, 46068, 8.9", "l40s"),
        ("NVIDIA H100 80GB HBM3, 81559, 9.0", "a100"),
    ],
)
def test_auto_goes_by_the_visible_cards_memory_and_dtypes(machine, card, profile):
    machine("Other, 4096, 6.1", card, visible="1")
    assert profiles.choose_profile()[0] == profile


def test_a_card_without_a_working_driver_is_an_error(machine, tmp_path):
    machine()
    assert profiles.choose_profile()[0] == "cpu"
    (tmp_path / "slot").mkdir()
    (tmp_path / "slot/vendor").write_text("0x10de\n")
    (tmp_path / "slot/class").write_text("0x030200\n")
    with pytest.raises(ConfigError, match="has an NVIDIA GPU"):
        profiles.choose_profile()


def test_each_pointer_leads_from_a_real_option_to_a_real_setting():
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer, ModelConfig, SFTConfig

    makers = (GRPOConfig, SFTConfig, GRPOTrainer.__init__, LoraConfig, ModelConfig)
    theirs = {name for each in makers for name in inspect.signature(each).parameters}
    # Unsloth's, and those of earlier versions that notebooks still have.
    theirs |= {
        "model_name",
        "max_seq_length",
        "fast_inference",
        "max_prompt_length",
        "warmup_ratio",
    }
    tables = [(STAGE_TYPES[kind], table) for kind, table in trl_names.OF_STAGES.items()]
    for owner, table in [*tables, (Settings, trl_names.OF_THE_RUN)]:
        assert table.keys() <= theirs and set(table.values()) <= owner.model_fields.keys()
    assert trl_names.WITHOUT_A_SETTING.keys() <= theirs


def test_a_stage_written_with_trls_names_gets_the_pointer_too():
    with pytest.raises(ValueError, match=r"GRPO has no beta\. Use kl_weight"):
        STAGE_TYPES["grpo"](name="rl", rewards=["format"], beta=0.1)


@pytest.mark.parametrize(
    ("recipe", "flags", "steps"),
    [
        ("dataset", {}, 0),
        ("dataset", {"sft.traces": "mine.jsonl"}, 100),
        ("gsm8k", {"sft.traces": "mine.jsonl"}, 100),
        ("dataset", {"sft.steps": 7, "sft.traces": "mine.jsonl"}, 7),
        ("dataset", {"sft.steps": 0, "sft.traces": "mine.jsonl"}, 0),
        ("frozen_lake", {"sft.teacher": "expert"}, 100),
    ],
)
def test_data_for_a_warm_start_turns_it_on_unless_the_steps_are_given(recipe, flags, steps):
    assert settings_for("l40s", recipe, **flags).stages[0].steps == steps
