"""Adapters and checkpoints from elsewhere. PEFT's own loading is the reference."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from helpers import settings_for
from playtune import ConfigError
from playtune.models.backends.cpu import CpuBackend
from playtune.models.published import PROJECTIONS, load_chat

THEIRS = (
    "{% for m in messages %}== {{ m.role }}\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}== assistant\n{% endif %}"
)


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def trained(base, folder, config):
    torch.manual_seed(0)
    model = peft.get_peft_model(load(base), config)
    for weight in filter(lambda each: each.requires_grad, model.parameters()):
        weight.data += 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return str(folder)


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "task_type": "CAUSAL_LM"} | options)


@torch.no_grad()
def logits(model):
    return model.eval()(torch.arange(3, 40)[None]).logits


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": "all-linear", "lora_dropout": 0.1},
        {"target_modules": ["down_proj"], "init_lora_weights": "gaussian"},
        {"target_modules": r".*\.(k|up)_proj", "init_lora_weights": False},
        {"target_modules": PROJECTIONS, "layers_to_transform": [1]},
        {"target_modules": PROJECTIONS, "exclude_modules": ["o_proj"]},
    ],
    ids=str,
)
def test_plain_lora_on_any_projections_is_pefts_model(tiny_model, tmp_path, options):
    folder = trained(tiny_model, tmp_path, lora(**options))
    backend = CpuBackend(settings_for(adapter=folder))
    expected = logits(peft.PeftModel.from_pretrained(load(tiny_model), folder))
    assert torch.allclose(logits(backend.model), expected, atol=1e-5)
    assert not torch.allclose(logits(load(tiny_model)), expected, atol=1e-2)
    assert all(each.any() for name, each in backend.live.items() if "lora_A" in name)  # all learn


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (lora(init_lora_weights="pissa"), "init_lora_weights='pissa'"),
        (lora(init_lora_weights="olora"), "init_lora_weights='olora'"),
        (lora(lora_alpha=5.5), "not an integer"),
        (lora(use_dora=True), "use_dora"),
        (lora(use_rslora=True), "use_rslora"),
        (lora(rank_pattern={"q_proj": 2}), "rank_pattern"),
        (lora(modules_to_save=["lm_head"]), "modules_to_save"),
        (lora(target_modules=["q_proj", "lm_head"]), "also holds lm_head"),
        (peft.IA3Config(task_type="CAUSAL_LM"), "peft_type='IA3'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_other_adapter_is_refused_with_a_cure_that_works(tiny_model, tmp_path, config, cause):
    folder = trained(tiny_model, tmp_path / "adapter", config)
    with pytest.raises(ConfigError, match=f"{cause}.*merge_and_unload"):
        CpuBackend(settings_for(adapter=folder))
    theirs = peft.PeftModel.from_pretrained(load(tiny_model), folder)
    expected = logits(theirs)
    theirs.merge_and_unload().save_pretrained(tmp_path / "merged")
    AutoTokenizer.from_pretrained(tiny_model).save_pretrained(tmp_path / "merged")
    backend = CpuBackend(settings_for(model=str(tmp_path / "merged")))
    assert torch.allclose(logits(backend.model), expected, atol=1e-3)


def test_weights_that_an_edited_configuration_leaves_out_are_left_out(tiny_model, tmp_path):
    folder = trained(tiny_model, tmp_path, lora(target_modules=PROJECTIONS))
    config = json.loads((file := tmp_path / "adapter_config.json").read_text())
    file.write_text(json.dumps(config | {"target_modules": ["up_proj"], "layers_to_transform": 0}))
    expected = logits(peft.PeftModel.from_pretrained(load(tiny_model), folder))
    assert torch.allclose(logits(CpuBackend(settings_for(adapter=folder)).model), expected)


@pytest.mark.parametrize("fault", ["lacks 1 of its weights", "are damaged", "no tokenizer files"])
def test_a_model_that_is_not_whole_is_refused(tiny_model, tmp_path, fault):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    weights = load_file(tiny_model / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    if fault == "are damaged":
        (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    for file in folder.glob("tokenizer*") if "tokenizer" in fault else ():
        file.unlink()
    with pytest.raises(ConfigError, match=fault):
        CpuBackend(settings_for(model=str(folder)))


def test_an_adapter_that_cannot_be_merged_is_not_told_to_be(tiny_model, tmp_path):
    config = peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")
    with pytest.raises(ConfigError, match="PEFT cannot merge"):
        settings_for(adapter=trained(tiny_model, tmp_path, config))


def test_an_adapter_brings_its_template_and_end_token_and_hands_them_on(tiny_model, tmp_path):
    folder = trained(tiny_model, tmp_path / "theirs", lora())
    theirs = AutoTokenizer.from_pretrained(tiny_model, eos_token="<|endoftext|>")
    theirs.chat_template = THEIRS
    theirs.save_pretrained(folder)
    asked = [{"role": "user", "content": "Why?"}]
    expected = theirs.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
    backend = CpuBackend(settings_for(adapter=folder))
    backend.save_adapter(tmp_path / "ours")
    for chat in (backend.chat, load_chat(settings_for(adapter=str(tmp_path / "ours")))[0]):
        assert list(chat.prompt_ids(asked)) == expected
        assert chat.answer_ids("")[0] == theirs.eos_token_id in chat.stop_ids
    assert settings_for(adapter=folder, chat_template=None).chat_template is None


def test_an_adapter_with_tokens_that_the_model_lacks_is_refused(tiny_model, tmp_path):
    folder = trained(tiny_model, tmp_path, lora())
    theirs = AutoTokenizer.from_pretrained(tiny_model, chat_template=THEIRS)
    theirs.add_tokens(["== user"])
    theirs.save_pretrained(folder)
    with pytest.raises(ConfigError, match="tokenizer that has other tokens"):
        CpuBackend(settings_for(adapter=folder))


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("gemma3", {}, "also takes images"),
        ("qwen3_5", {}, "also takes images"),
        ("t5", {}, "not a causal language model"),
        ("qwen3", {"architectures": ["Qwen3ForSequenceClassification"]}, "not a causal"),
        ("qwen3", {"architectures": ["Qwen3Model"], "tie_word_embeddings": False}, "not a causal"),
        ("qwen3", {"quantization_config": {"quant_method": "awq"}}, "quantised with awq"),
        ("gpt2", {}, "is a gpt2 model"),
    ],
)
def test_a_checkpoint_that_cannot_be_trained_is_refused_by_its_config_alone(
    tmp_path, backend, kind, options, cause
):
    transformers.AutoConfig.for_model(kind, **options).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=cause):
        load_chat(settings_for(model=str(tmp_path), backend=backend))


def test_another_kind_of_text_model_is_left_to_unsloth(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    config = transformers.AutoConfig.for_model("gemma2", num_hidden_layers=2)
    (folder / "config.json").write_text(json.dumps(config.to_dict()))
    assert load_chat(settings_for(model=str(folder), backend="gpu"))[1].model_type == "gemma2"
