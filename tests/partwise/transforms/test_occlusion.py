import itertools

import numpy as np
from PIL import Image

from datamodules.occluders import load_occluders
from partwise.transforms.occlusion import TextureBank


def compute_unit_thumbnails(images):
    """Return centered grayscale thumbnails of unit norm, whose dot products are correlations."""
    thumbnails = [image.convert("L").resize((24, 24), Image.Resampling.BOX) for image in images]
    rows = np.array([np.asarray(thumbnail).ravel() for thumbnail in thumbnails], float)
    rows -= rows.mean(axis=1, keepdims=True)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def test_texture_bank_shares_no_texture_with_validation_or_test_occluders(instances):
    thumbnail_groups = [
        compute_unit_thumbnails(occluder.rgb for occluder in load_occluders(None, split)) for split in ("val", "test")
    ]
    thumbnail_groups.append(compute_unit_thumbnails(TextureBank(instances).textures))
    for first_group, second_group in itertools.combinations(thumbnail_groups, 2):
        assert (first_group @ second_group.T).max() < 0.9


def test_texture_bank_excludes_objects(instances):
    for texture in TextureBank(instances).textures:
        is_lamp_color = (np.asarray(texture) == (255, 0, 0)).all(axis=2)
        assert is_lamp_color.mean() < 0.03  # At most the pixels along an object's edge
