"""Usage: python -m tests.emulated_accelerator ARGUMENTS_JSON

Runs `partwise` commands on an emulated device that, like Apple's MPS, is neither a CPU nor CUDA and has no float64.
The device cannot be unregistered, so it needs a process of its own.
"""

import json
import sys
import threading

import numpy as np
import torch
from lightning.pytorch.accelerators import AcceleratorRegistry, CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy, StrategyRegistry
from torch.overrides import TorchFunctionMode
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from experiments.cli import main
from partwise.categorization import linear

DEVICE_TYPE = "emulated"
aten = torch.ops.aten
# The operations whose arguments may be on different devices
TRANSFER_OPERATIONS = {aten.copy_, aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_, aten.view_as}


class DeviceModule(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


class EmulatedTensor(torch.Tensor):
    """A tensor on the emulated device, whose values are those of a CPU tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, cpu_tensor):
        if cpu_tensor.dtype == torch.float64:
            raise TypeError("the device has no float64")
        layout = {"strides": cpu_tensor.stride(), "storage_offset": cpu_tensor.storage_offset()}
        device = torch.device(DEVICE_TYPE, 0)
        with torch.inference_mode(cpu_tensor.is_inference()):  # A view of a normal tensor is a normal tensor.
            tensor = cls._make_wrapper_subclass(cls, cpu_tensor.shape, dtype=cpu_tensor.dtype, device=device, **layout)
        tensor.cpu_tensor = cpu_tensor
        return tensor

    def __repr__(self):
        return f"EmulatedTensor({self.cpu_tensor})"

    def tolist(self):
        return self.cpu_tensor.tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return run_operation(operation, args, kwargs or {})


def iterate_leaves(values):
    for value in values:
        yield from value if isinstance(value, list | tuple) else [value]


def move_to_cpu(value):
    if isinstance(value, list | tuple):
        return [move_to_cpu(item) for item in value]
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value.cpu_tensor if isinstance(value, EmulatedTensor) else value


def run_operation(operation, args, kwargs):
    """Run `operation` on the CPU, and reject float64 and mixed devices if it involves the emulated device."""
    leaves = list(iterate_leaves([*args, *kwargs.values()]))
    has_emulated_input = any(isinstance(leaf, EmulatedTensor) for leaf in leaves)
    output_device = next((leaf for leaf in leaves if isinstance(leaf, torch.device)), None)
    has_emulated_output = has_emulated_input if output_device is None else output_device.type == DEVICE_TYPE
    if not has_emulated_input and not has_emulated_output:
        return operation(*args, **kwargs)

    is_copy = operation.overloadpacket is aten.copy_
    if any(leaf is torch.float64 for leaf in leaves) or (is_copy and torch.float64 in (args[0].dtype, args[1].dtype)):
        raise TypeError(f"{operation}: the device has no float64")
    has_cpu_input = any(isinstance(leaf, torch.Tensor) and leaf.is_cpu and leaf.ndim > 0 for leaf in leaves)
    if has_emulated_input and has_cpu_input and operation.overloadpacket not in TRANSFER_OPERATIONS:
        raise RuntimeError(f"{operation}: expected all tensors to be on one device")

    output = operation(*move_to_cpu(args), **{name: move_to_cpu(value) for name, value in kwargs.items()})
    if operation.overloadpacket.__name__.endswith("_") and isinstance(output, torch.Tensor):
        return args[0]
    return tree_map_only(torch.Tensor, EmulatedTensor, output) if has_emulated_output else output


class FactoryMode(TorchDispatchMode):
    """Intercepts the operations that create a tensor on the device without an input on it."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return run_operation(operation, args, kwargs or {})


class ConstructorMode(TorchFunctionMode):
    """Intercepts the constructors from Python values, which bypass dispatch modes."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") is not None:
            return function(*args, **kwargs | {"device": "cpu"}).to(kwargs["device"])
        if function is torch.Tensor.new_tensor:
            return torch.tensor(args[1], **{"dtype": args[0].dtype} | kwargs).to(args[0].device)
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(args[0], EmulatedTensor):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            indices = tuple(torch.tensor(index) if isinstance(index, list | np.ndarray) else index for index in indices)
            return function(args[0], indices, *args[2:])
        return function(*args, **kwargs)


class EmulatedAccelerator(CPUAccelerator):
    def setup_device(self, device):
        assert device.type == DEVICE_TYPE


def enable_modes_in_threads():
    """torch's modes are local to a thread."""
    run_thread = threading.Thread.run

    def run_with_modes(thread):
        with FactoryMode(), ConstructorMode():
            run_thread(thread)

    threading.Thread.run = run_with_modes


def run_commands(argument_lists):
    linear.MAX_ITERATIONS = 2  # Emulation makes L-BFGS's many small operations slow.
    backend_registration._setup_privateuseone_for_python_backend(DEVICE_TYPE, DeviceModule())
    AcceleratorRegistry.register(DEVICE_TYPE, EmulatedAccelerator)
    StrategyRegistry.register(DEVICE_TYPE, SingleDeviceStrategy, device=torch.device(DEVICE_TYPE, 0))
    enable_modes_in_threads()
    with FactoryMode(), ConstructorMode():
        for arguments in argument_lists:
            assert main(arguments) == 0, arguments


if __name__ == "__main__":
    run_commands(json.loads(sys.argv[1]))
