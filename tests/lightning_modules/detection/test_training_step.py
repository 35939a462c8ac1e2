"""The losses and their backward pass have static shapes and never synchronize with the host."""

import pytest
import torch
from lightning import Callback
from torch.utils._pytree import tree_leaves, tree_map_only

from partwise.features.view_store import DeviceViewStore
from tests.lightning_modules.detection.helpers import (
    MODULE_FACTORIES,
    VOTING_MODULE_FACTORIES,
    create_data,
    create_module,
    fit_module,
)


class FirstBatchRecorder(Callback):
    """Records the first training batch and the names of the parameters that it gave no gradient."""

    def on_train_batch_start(self, trainer, module, batch, batch_index):
        self.batch = batch
        self.dataset = module.train_dataset
        self.num_workers = trainer.train_dataloader.num_workers

    def on_after_backward(self, trainer, module):
        self.unused_parameters = get_parameters_without_gradient(module)


def get_parameters_without_gradient(module):
    return [name for name, parameter in module.named_parameters() if parameter.requires_grad and parameter.grad is None]


def run_first_step(module, data, **trainer_arguments):
    recorder = FirstBatchRecorder()
    module.finalize_model = lambda: None  # It is slow, and no part of a step.
    fit_module(module, data, max_steps=1, callbacks=[recorder], **trainer_arguments)
    module.zero_grad()
    return recorder


def get_gradients(module):
    return {name: parameter.grad for name, parameter in module.named_parameters() if parameter.grad is not None}


@pytest.mark.parametrize("name", VOTING_MODULE_FACTORIES)
def test_compute_losses_and_backward_run_on_meta_device(name, tiny_data):
    module = create_module(name)
    recorder = run_first_step(module, tiny_data)
    module.to("meta")
    batch = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), recorder.batch)

    losses = module.compute_losses(batch)
    sum(losses.values()).backward()

    assert all(loss.is_meta and loss.shape == () for loss in losses.values())
    assert get_parameters_without_gradient(module) == []


@pytest.mark.parametrize("name", VOTING_MODULE_FACTORIES)
def test_compute_losses_compiles_to_one_graph_with_equal_results(name, tiny_data):
    module = create_module(name)
    batch = run_first_step(module, tiny_data).batch
    torch.compiler.reset()

    def run_step(compute_losses):
        torch.manual_seed(0)
        module.zero_grad()
        losses = compute_losses(batch)
        sum(losses.values()).backward()
        return losses, get_gradients(module)

    expected_losses, expected_gradients = run_step(module.compute_losses)
    losses, gradients = run_step(torch.compile(module.compute_losses, backend="aot_eager", fullgraph=True))

    torch.testing.assert_close(losses, expected_losses, rtol=1e-4, atol=1e-5)
    assert gradients.keys() == expected_gradients.keys()
    for parameter_name, expected_gradient in expected_gradients.items():
        # Some CPUs run these layers in bfloat16, whose rounding depends on how an operation is decomposed.
        error = (gradients[parameter_name] - expected_gradient).norm()
        assert error <= 0.02 * expected_gradient.norm() + 1e-6, parameter_name


@pytest.mark.parametrize("name", MODULE_FACTORIES)
def test_trainable_parameters_have_a_group_and_a_gradient(name, tiny_data):
    """DistributedDataParallel raises an error for a trainable parameter without a gradient."""
    module = create_module(name)

    recorder = run_first_step(module, tiny_data)

    assert recorder.unused_parameters == []
    grouped_ids = {id(parameter) for group in module.get_parameter_groups() for parameter in group.module.parameters()}
    assert {id(parameter) for parameter in module.parameters() if parameter.requires_grad} <= grouped_ids


@pytest.mark.gpu
@pytest.mark.parametrize("name", VOTING_MODULE_FACTORIES)
def test_compute_losses_and_backward_do_not_synchronize(name, tiny_data):
    module = create_module(name)
    batch = run_first_step(module, tiny_data, accelerator="cuda", precision="bf16-mixed").batch
    module.cuda()  # The Trainer has moved it back to the CPU.

    def run_step():
        with torch.autocast("cuda", torch.bfloat16):
            loss = sum(module.compute_losses(batch).values())
        loss.backward()
        return loss

    run_step()  # Libraries may synchronize when they select their kernels.
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = run_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["detect", "deepvoting", "scalenet_dense"])
def test_training_features_stay_on_gpu(name, tiny_dataset, empty_cache_directory):
    data = create_data(tiny_dataset, num_workers=2)

    recorder = run_first_step(create_module(name), data, accelerator="cuda", precision="bf16-mixed")

    for group in recorder.dataset.groups.values():
        assert isinstance(group.store, DeviceViewStore)
        assert all(tensor.is_cuda for tensor in tree_leaves(group.get_first_views([0, 1])))
    assert recorder.num_workers == 0
    assert not list(empty_cache_directory.rglob("*.safetensors"))
