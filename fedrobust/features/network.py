"""The backbones, as modules from normalised images `[n, 3, H, W]` to patches `[n, h, w, d]`."""

from importlib.metadata import entry_points
from pathlib import Path

import timm
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn
from torch.nn import functional

from fedrobust.core.errors import FedRobustError, require, unknown
from fedrobust.features.int8 import quantise
from fedrobust.features.spec import BACKBONES, DINO, DINO_BLOCKS, FeatureSpec, tile_step

_PIXELS_AT_ONCE = 2**21
_STRIDES = {"layer1": 4, "layer2": 8, "layer3": 16, "layer4": 32}
_DINO_NAMES = {
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.cls_token": "cls_token",
    "encoder.layer": "blocks",
    "attention.attention": "attn",
    "attention.output.dense": "attn.proj",
    "layer_scale": "ls",
    "lambda1": "gamma",
    "layernorm": "norm",
}


class CnnPatches(nn.Module):
    """PatchCore features (Roth et al., 2022): each layer averaged locally, joined on the finest grid."""

    def __init__(self, spec: FeatureSpec) -> None:
        super().__init__()
        self.window = spec.neighborhood_size
        try:
            with torch.device("meta"):
                stages = timm.create_model(spec.backbone, features_only=True).feature_info
        except (RuntimeError, AssertionError) as error:
            raise FedRobustError(f"model.backbone: {error}; use {DINO} or a timm CNN") from error
        require(len(set(stages.reduction())) > 1, f"model.backbone: {spec.backbone} is not a CNN")
        index = dict(zip(stages.module_name(), stages.out_indices, strict=True))
        by_stride = dict(zip(stages.reduction(), stages.out_indices, strict=True))
        index = {name: by_stride[stride] for name, stride in _STRIDES.items() if stride in by_stride} | index
        for layer in spec.layers:
            require(layer in index, f"model.layers: for {spec.backbone}, {unknown('layer', layer, index)}")
        wanted = tuple(sorted({index[layer] for layer in spec.layers}))
        self.body = timm.create_model(spec.backbone, features_only=True, out_indices=wanted)

    def rename(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        # timm's feature wrapper flattens some containers, turning `stages.0` into `stages_0`.
        flat = {name.replace(".", "_"): value for name, value in weights.items()}
        return {name: flat[key] for name in self.body.state_dict() if (key := name.replace(".", "_")) in flat}

    def forward(self, images: Tensor) -> Tensor:
        maps = [
            functional.avg_pool2d(layer, self.window, 1, self.window // 2, count_include_pad=False)
            for layer in self.body(images.contiguous(memory_format=torch.channels_last))
        ]
        maps[1:] = [functional.interpolate(m, maps[0].shape[2:], mode="bilinear") for m in maps[1:]]
        return torch.cat(maps, 1).permute(0, 2, 3, 1)


class DinoPatches(nn.Module):
    """DINOv2's last-layer patch tokens at unit length, or the mean of the layer-normed tokens after some blocks."""

    def __init__(self, spec: FeatureSpec) -> None:
        super().__init__()
        self.taken = [int(block) - 1 for block in spec.layers]
        depth = 1 + max(self.taken, default=DINO_BLOCKS - 1)
        self.body = timm.create_model(
            "vit_small_patch14_dinov2", img_size=_window(spec)[::-1], depth=depth, num_classes=0, weight_init="skip"
        )
        self.grid = self.body.patch_embed.grid_size

    def rename(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """From the names in Meta's release to timm's."""
        renamed = {}
        for name, value in weights.items():
            for theirs, ours in _DINO_NAMES.items():
                name = name.replace(theirs, ours)
            renamed[name] = value
        for name in [name for name in renamed if ".query." in name]:
            parts = [renamed.pop(name.replace("query", part)) for part in ("query", "key", "value")]
            renamed[name.replace("query", "qkv")] = torch.cat(parts)
        renamed["pos_embed"] = resample_abs_pos_embed(renamed["pos_embed"], list(self.grid))
        return {name: renamed[name] for name in self.body.state_dict()}

    def forward(self, images: Tensor) -> Tensor:
        if self.taken:
            layers = self.body.forward_intermediates(images, self.taken, output_fmt="NLC", intermediates_only=True)
            return functional.layer_norm(torch.stack(layers), layers[0].shape[2:]).mean(0).unflatten(1, self.grid)
        tokens = self.body.forward_features(images)[:, 1:]
        return functional.normalize(tokens, dim=2).unflatten(1, self.grid)


class PluggedPatches(nn.Module):
    """Another package's backbone, which gives `[n, d, h, w]`. Only installed ones are found, so a model file
    that names one runs no code of its own choosing."""

    def __init__(self, spec: FeatureSpec) -> None:
        super().__init__()
        self.body = entry_points(group=BACKBONES)[spec.backbone].load()()

    def rename(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        return weights

    def forward(self, images: Tensor) -> Tensor:
        return self.body(images).permute(0, 2, 3, 1)


def _window_starts(side: int, tiles: int, window: int) -> list[int]:
    """Along one axis, the first pixel of each tile's margin."""
    tile = side // tiles
    return [min(max(0, at * tile - (window - tile) // 2), side - window) for at in range(tiles)]


def _tile_windows(side: int, tiles: int, window: int) -> Tensor:
    """Along one axis, the pixels of all tiles with their margins, laid side by side."""
    return torch.tensor([start + pixel for start in _window_starts(side, tiles, window) for pixel in range(window)])


def _tile_interiors(side: int, tiles: int, window: int, patches: int) -> Tensor:
    """Along one axis of the windows' grids, laid side by side: the patches that are not in a margin."""
    tile = side // tiles
    stride = window // patches
    kept = list[int]()
    for at, start in enumerate(_window_starts(side, tiles, window)):
        first = at * patches + (at * tile - start) // stride
        kept += range(first, first + tile // stride)
    return torch.tensor(kept)


class Tiled(nn.Module):
    """Runs each tile with a margin of its neighbours, so that a defect on a seam is seen whole, and joins the grids.

    Tiles go through the backbone in batches, as a conversion to ONNX traces it anew for each call.
    """

    def __init__(self, spec: FeatureSpec, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.spec = spec

    def forward(self, images: Tensor) -> Tensor:
        (width, height) = _window(self.spec)
        (columns, rows) = self.spec.tiles
        across, down = zip(self.spec.size, self.spec.tiles, (width, height), strict=True)
        windows = images.index_select(2, _tile_windows(*down).to(images.device))
        windows = windows.index_select(3, _tile_windows(*across).to(images.device))
        windows = windows.unflatten(3, (columns, width)).unflatten(2, (rows, height))
        windows = windows.permute(2, 4, 0, 1, 3, 5).flatten(0, 1)  # [tiles, n, 3, height, width]

        batches = windows.split(max(1, _PIXELS_AT_ONCE // (width * height)))
        grids = torch.cat([self.network(batch.flatten(0, 1)).unflatten(0, (len(batch), -1)) for batch in batches])
        patches_down, patches_across = grids.shape[2:4]
        joined = grids.unflatten(0, (rows, columns)).permute(2, 0, 3, 1, 4, 5).flatten(3, 4).flatten(1, 2)
        joined = joined.index_select(1, _tile_interiors(*down, patches_down).to(images.device))
        return joined.index_select(2, _tile_interiors(*across, patches_across).to(images.device))


class Cropped(nn.Module):
    """Runs the centre of each image alone. Each patch outside it is a copy of the nearest one inside."""

    def __init__(self, spec: FeatureSpec, network: nn.Module) -> None:
        super().__init__()
        assert spec.center_crop
        self.network = network
        self.crop = spec.center_crop
        self.margins = [(side - kept) // 2 for side, kept in zip(spec.size, spec.center_crop, strict=True)]

    def forward(self, images: Tensor) -> Tensor:
        (width, height) = self.crop
        (left, top) = self.margins
        grids = self.network(images[:, :, top : top + height, left : left + width])
        stride = round(width / grids.shape[2])
        require(not (left % stride or top % stride), "preprocessing.center_crop: its margins are less than a patch")
        padding = (left // stride, left // stride, top // stride, top // stride)
        return functional.pad(grids.permute(0, 3, 1, 2), padding, "replicate").permute(0, 2, 3, 1)


def _window(spec: FeatureSpec) -> tuple[int, int]:
    """A tile with its margins."""
    margin = tile_step(spec.backbone) * (2 if spec.backbone == DINO else 1)
    width, height = (min(side, side // n + 2 * margin) for side, n in zip(spec.size, spec.tiles, strict=True))
    return width, height


@torch.random.fork_rng(devices=[])  # the caller's seeded stream is not drawn from
def _untrained(spec: FeatureSpec) -> CnnPatches | DinoPatches | PluggedPatches:
    if spec.backbone == DINO:
        return DinoPatches(spec)
    return PluggedPatches(spec) if spec.backbone in entry_points(group=BACKBONES).names else CnnPatches(spec)


def _whole(spec: FeatureSpec, network: nn.Module) -> nn.Module:
    if spec.center_crop:
        network = Cropped(spec, network)
    elif spec.tiles != (1, 1):
        network = Tiled(spec, network)
    return network.eval().requires_grad_(False)


def load_network(spec: FeatureSpec, weights: Path, device: str) -> nn.Module:
    network = _untrained(spec)
    try:
        network.body.load_state_dict(network.rename(load_file(weights)))
    except SafetensorError as error:
        raise FedRobustError(f"{weights}: not a safetensors file ({error}); pickles are not read") from error
    except (RuntimeError, KeyError) as error:
        raise FedRobustError(f"{weights}: these are not weights of {spec.backbone}") from error
    if spec.precision == "int8":
        first, *others = network.body.blocks
        for part in (first.attn, *others):  # the outliers in the first MLP would move the features three times as far
            quantise(part)
    return _whole(spec, network).to(device, torch.float32, memory_format=torch.channels_last)  # type: ignore[call-overload]


def patch_shape(spec: FeatureSpec) -> tuple[int, int, int]:
    """(grid height, grid width, features), which needs no weights."""
    with torch.inference_mode():
        _, height, width, dim = _whole(spec, _untrained(spec))(torch.zeros(1, 3, *spec.size[::-1])).shape
    return height, width, dim
