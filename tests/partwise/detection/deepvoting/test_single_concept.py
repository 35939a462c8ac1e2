import torch

from partwise.detection.deepvoting.single_concept import SingleConceptVoting


def test_single_concept_voting_selects_concept_that_is_active_on_each_part(training_crops):
    activation_maps, annotations = training_crops
    layer = SingleConceptVoting(num_concepts=10, num_parts=2, kernel_size=7)
    layer.fit(activation_maps, annotations, anchors=torch.full((2, 2), 3.0))
    torch.testing.assert_close(layer(activation_maps[0][None])[0], activation_maps[0][..., [2, 7]])
