import torch
from torchvision.ops import box_iou
from torchvision.transforms.functional import pil_to_tensor

from partwise import saving
from tests.partwise.detection.builders import make_shape_image


@torch.no_grad()
def test_analyze_proposals_classifies_extra_proposals_in_image_pixels(stored_archive):
    model = saving.load_model(stored_archive / "rcnn")
    for parameter in model.network.roi_heads.box_predictor.parameters():
        parameter.zero_()  # Every region keeps its box.
    model.network.roi_heads.nms_thresh = 1
    images = [pil_to_tensor(make_shape_image(size, [20, 20, 130, 130])) for size in ((400, 300), (150, 260))]
    extra_proposals = [torch.tensor([[31.0, 42, 333, 254]]), torch.tensor([[7.0, 80, 141, 247]])]

    analysis = model.analyze_proposals(images, extra_proposals)

    for image_index, boxes in enumerate(extra_proposals):
        for output, has_extra_box in ((analysis.detections, False), (analysis.oracle_detections, True)):
            best_iou = box_iou(output.boxes[output.image_indices == image_index], boxes).max().item()
            assert (best_iou > 0.999) == has_extra_box
