"""Removes whole layers and MLP channels. The result is an ordinary, smaller model."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from playtune.config.settings import Settings
from playtune.models.published import load_weights
from playtune.models.samples import Ids
from playtune.utils.errors import ConfigError

_ALIGNMENT = 64  # GPU kernels are fastest on widths that are multiples of this.
_BY_LAYER = ("layer_types", "no_rope_layers")


def write_pruned(settings: Settings, texts: Sequence[Ids], folder: Path) -> tuple[int, int]:
    """Prune the layers and channels that matter least on `texts`, and save the model.

    Return the number of parameters before and after pruning.
    """
    model = load_weights(settings.model, dtype="auto")
    AutoTokenizer.from_pretrained(settings.model).save_pretrained(folder)
    _require_prunable(model, settings)
    stored_dtype, before = model.dtype, model.num_parameters()
    on_gpu = settings.backend == "gpu" and torch.cuda.is_available()
    model = model.cuda() if on_gpu else model.float()
    if settings.prune_layers:
        _drop_layers(model, _importances(model, texts)[0], settings.prune_layers)
    if settings.prune_channels:
        _drop_channels(model, _importances(model, texts)[1], settings.prune_channels)
    model.to("cpu", stored_dtype).save_pretrained(folder)
    torch.cuda.empty_cache()
    return before, model.num_parameters()


def _require_prunable(model: Any, settings: Settings) -> None:
    layers = getattr(model.get_decoder(), "layers", [])
    mlps = [getattr(layer, "mlp", None) for layer in layers]
    is_quantised = getattr(model.config, "quantization_config", None)
    is_plain = hasattr(model.config, "intermediate_size") and not is_quantised
    if not is_plain or not mlps or not all(hasattr(mlp, "gate_proj") for mlp in mlps):
        raise ConfigError(
            f"{settings.model} cannot be pruned, because pruning needs an unquantised text model "
            "with gated MLPs. Prune it yourself, and pass --model PRUNED --teacher ORIGINAL."
        )
    if settings.prune_layers >= len(layers):
        raise ConfigError(f"{settings.model} has {len(layers)} layers. Lower prune_layers.")


@torch.no_grad()
def _importances(model: Any, texts: Sequence[Ids]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the importance of each layer and of each MLP channel.

    A layer's importance is the cosine distance between its input and its output. A channel's
    importance is the squared size of what it adds to the hidden state.
    """
    layers = model.get_decoder().layers
    distances = torch.zeros(len(layers), device=model.device)
    energies = torch.zeros(len(layers), model.config.intermediate_size, device=model.device)

    def after_layer(index: int, _: Any, inputs: Any, output: torch.Tensor) -> None:
        distances[index] += (
            1 - torch.cosine_similarity(inputs[0].float(), output.float(), -1)
        ).sum()

    def before_down(index: int, _: Any, inputs: Any) -> None:
        energies[index] += inputs[0].float().square().sum(dim=(0, 1))

    hooks = []
    for index, layer in enumerate(layers):
        hooks.append(layer.register_forward_hook(partial(after_layer, index)))
        hooks.append(layer.mlp.down_proj.register_forward_pre_hook(partial(before_down, index)))
    for ids in texts:
        model.get_decoder()(input_ids=torch.tensor([ids], device=model.device), use_cache=False)
    for hook in hooks:
        hook.remove()
    columns = [layer.mlp.down_proj.weight.float().square().sum(dim=0) for layer in layers]
    return distances, energies * torch.stack(columns)


def _drop_layers(model: Any, importance: torch.Tensor, count: int) -> None:
    decoder, kept = model.get_decoder(), _highest(importance, len(importance) - count).tolist()
    decoder.layers = torch.nn.ModuleList(decoder.layers[index] for index in kept)
    for name in _BY_LAYER:
        if values := getattr(model.config, name, None):
            setattr(model.config, name, [values[index] for index in kept])
    model.config.num_hidden_layers = len(kept)


def _drop_channels(model: Any, importance: torch.Tensor, share: float) -> None:
    """Drop the same number of channels from every layer, because a config has one MLP width."""
    width = model.config.intermediate_size
    size = round(width * (1 - share) / _ALIGNMENT) * _ALIGNMENT
    size = size if 0 < size < width else min(max(round(width * (1 - share)), 1), width - 1)
    for layer, scores in zip(model.get_decoder().layers, importance, strict=True):
        kept = _highest(scores, size)
        for weight in (*layer.mlp.gate_proj.parameters(), *layer.mlp.up_proj.parameters()):
            weight.data = weight.data[kept]
        layer.mlp.down_proj.weight.data = layer.mlp.down_proj.weight.data[:, kept].contiguous()
    model.config.intermediate_size = size


def _highest(values: torch.Tensor, count: int) -> torch.Tensor:
    return values.topk(count).indices.sort().values
