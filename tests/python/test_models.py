"""Whole models, unchanged, with and without enable()."""

import copy

import pytest
import torch
import torchvision
from torch.testing import assert_close

import millpond

pytestmark = pytest.mark.slow


def served_since(before):
    return {name for name, count in millpond.stats()["served"].items() if count != before["served"].get(name)}


def test_a_pretrained_resnet_sees_the_same_cat(device):
    timm = pytest.importorskip("timm", reason="timm is not installed")
    photographs = pytest.importorskip("skimage.data", reason="scikit-image is not installed")
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval().to(device)
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    image = prepare(torchvision.transforms.functional.to_pil_image(photographs.chelsea()))[None].to(device)
    expected, before = model(image).topk(5).indices, millpond.stats()
    with millpond.enable():
        assert torch.equal(model(image).topk(5).indices, expected)
    assert 281 <= expected[0, 0] <= 285, "ImageNet's domestic cats"
    assert served_since(before) == {"max_pool2d", "adaptive_avg_pool2d"}


def test_mask_rcnn_takes_the_same_step(device):
    model = torchvision.models.detection.maskrcnn_resnet50_fpn(
        weights_backbone=None, num_classes=3, min_size=128, max_size=160, box_batch_size_per_image=32
    ).to(device, torch.float64)
    images = list(torch.rand(2, 3, 128, 160, device=device, dtype=torch.float64))
    boxes = images[0].new_tensor([[10, 12, 90, 100], [60, 30, 150, 120]])
    targets = [{"boxes": boxes, "labels": boxes.new_tensor([1, 2]).long(), "masks": (images[0][:2] > 0.5).byte()}] * 2

    def gradients():
        torch.manual_seed(1)
        fresh = copy.deepcopy(model)
        sum(fresh(images, targets).values()).backward()
        return [each.grad for each in fresh.parameters() if each.grad is not None]

    expected, before = gradients(), millpond.stats()
    with millpond.enable():
        assert_close(gradients(), expected, rtol=1e-6, atol=1e-8)
    assert {"multiscale_roi_align", "roi_align"} <= served_since(before)
    assert millpond.stats()["passed_on"] == before["passed_on"]


@pytest.mark.parametrize("name", ["GraphSAGE", "GAT", "GIN"])
def test_graph_networks_match_stock_and_repeat(device, geometric, name):
    model = getattr(geometric.nn, name)(16, 32, 2, 4).to(device)
    x, edges = torch.randn(3000, 16, device=device), (torch.rand(2, 40000, device=device) ** 2 * 3000).long()

    def train():
        fresh = copy.deepcopy(model)
        optimizer = torch.optim.SGD(fresh.parameters(), 1e-5)
        for _ in range(20):
            optimizer.zero_grad()
            fresh(x, edges).square().mean().backward()
            optimizer.step()
        return torch.nn.utils.parameters_to_vector(fresh.parameters())

    expected = train()
    with millpond.enable():
        first, second = train(), train()
    assert torch.equal(first, second)
    assert_close(first, expected, rtol=1e-3, atol=1e-4)
