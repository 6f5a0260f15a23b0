"""Tiny random vision transformers, saved as the hub's are."""

import torch

from detector.extras import import_extra

SHAPE = {
    "hidden_size": 16,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 7,
}


def write_foundation(folder, kind="dinov2", seed=0):
    """Return the folder, and the model that is in it."""
    transformers = import_extra("transformers", "foundation", "The test")
    width = {"intermediate_size": 32} if kind in ("vit", "dinov3_vit") else {"mlp_ratio": 2}
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.2, **SHAPE, **width)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = transformers.AutoModel.from_config(config).eval()
    model.save_pretrained(folder)
    return folder, model
