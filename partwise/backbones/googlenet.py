"""torchvision's GoogLeNet, which timm lacks, with the interface of a timm model."""

from collections import OrderedDict
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torchvision.models import GoogLeNet, GoogLeNet_Weights

from partwise.errors import InputError, wrap_read_errors

NAME = "googlenet"
CLASSIFIER_MODULE_NAMES = ("aux1", "aux2", "avgpool", "dropout", "fc")


class GoogLeNetFeatures(nn.Sequential):
    """The convolutional layers of GoogLeNet."""

    # The weights expect inputs in [-1, 1]. torchvision gets there from ImageNet's normalization by `transform_input`.
    pretrained_cfg: ClassVar[dict[str, Any]] = {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)}

    def forward_features(self, inputs: Tensor) -> Tensor:
        return self(inputs)


def get_weights_path() -> Path:
    """Return the weights file in torch's hub cache, downloading it from torchvision's server if it is missing."""
    url = GoogLeNet_Weights.IMAGENET1K_V1.url
    path = Path(torch.hub.get_dir(), "checkpoints", Path(url).name)
    if path.exists():
        return path

    path.parent.mkdir(parents=True, exist_ok=True)
    hash_prefix = path.stem.rpartition("-")[2]
    try:
        torch.hub.download_url_to_file(url, str(path), hash_prefix=hash_prefix, progress=False)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"cannot download GoogLeNet's weights from {url} ({error}). Pass a copy of that file as "
            "--model.backbone_weights, or use a similar timm model such as --model.backbone inception_v3.tv_in1k."
        ) from error
    return path


def create_model(weights_path: Path | None) -> GoogLeNetFeatures:
    """Create the network without its classifiers, and load `weights_path` unless it is None."""
    with torch.random.fork_rng(devices=[]):
        full_model = GoogLeNet(aux_logits=False, init_weights=False)
    layers = [(name, layer) for name, layer in full_model.named_children() if name not in CLASSIFIER_MODULE_NAMES]
    model = GoogLeNetFeatures(OrderedDict(layers))
    if weights_path is not None:
        with wrap_read_errors(weights_path, "weights file for GoogLeNet"):
            state_dict = torch.load(weights_path, map_location="cpu", weights_only=True)
            model.load_state_dict(
                {key: tensor for key, tensor in state_dict.items() if not key.startswith(CLASSIFIER_MODULE_NAMES)}
            )
    return model
