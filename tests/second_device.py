"""A stand-in for a GPU: CPU tensors that pose as living on another device.

Inside `with SecondDevice():`, tensors can be made on and moved to DEVICE. They compute for real,
and raise wherever CUDA would. The mode also notes each time that the host would wait for the GPU,
and the size of each copy from the host.
"""

from contextlib import ExitStack
from importlib import import_module
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("lazy", 0)  # a device type that every build knows, and nothing here uses
DEVICE_TYPES = ["cpu", DEVICE.type]
INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")  # these take CPU indices
WAITING = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "bincount")


class Remote(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        with torch.inference_mode(inner.is_inference()):
            self = cls._make_wrapper_subclass(
                cls, inner.shape, dtype=inner.dtype, device=DEVICE, **layout
            )
        self.inner = inner
        return self

    def __reduce_ex__(self, protocol):  # saved and copied as a GPU's tensors are
        return self.inner.__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self):
        raise TypeError("can't convert a tensor on the second device to numpy")

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        raise RuntimeError("used outside SecondDevice")


# These two take the place of torch's own. They have to be classes, since a library that is first
# imported meanwhile may name them in its annotations.


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        self = super().__new__(cls)
        self.is_remote = torch.device(device).type == DEVICE.type
        return self


class Autocast(torch.autocast):
    def __init__(self, device_type, *rest, **more):
        super().__init__("cpu", *rest, **more)


class Kernels(TorchDispatchMode):
    def __init__(self, waits, copies):
        super().__init__()
        self.waits, self.copies = waits, copies

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), operation.__name__.partition(".")[0]
        if name in ("to", "item", "is_nonzero"):  # inference mode hands these over undivided
            with self:
                return operation.decompose(*args, **kwargs)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        remote = any(isinstance(x, Remote) for x in tensors)
        target = kwargs.get("device")
        there = target.type == DEVICE.type if target else remote
        if not (remote or there):
            return operation(*args, **kwargs)
        if name in INDEXING and isinstance(args[0], Remote):
            tensors = [args[0], *args[2:3]]
            self.waits += [name for i in args[1] if i is not None and i.dtype == torch.bool]
        if name != "copy_" and any(x.dim() and not isinstance(x, Remote) for x in tensors * remote):
            raise RuntimeError(f"{name}: expected all tensors to be on the same device")
        if name in WAITING or not there:
            self.waits.append(name)
        if there and any(x.dim() and not isinstance(x, Remote) for x in tensors):
            self.copies.append(sum(x.numel() for x in tensors if not isinstance(x, Remote)))
        if target:
            kwargs["device"] = torch.device("cpu")
        inner, inner_kwargs = tree_map_only(Remote, lambda x: x.inner, (args, kwargs))
        result = operation(*inner, **inner_kwargs)
        if torch.Tag.inplace_view in operation.tags:  # such as squeeze_, which changes the shape
            return return_and_correct_aliasing(operation, args, kwargs, Remote(result))
        if name.endswith("_") and isinstance(result, torch.Tensor):
            return args[0]
        return tree_map_only(torch.Tensor, Remote, result) if there else result


class SecondDevice(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits, self.copies = [], []
        self.surroundings = ExitStack()

    def __enter__(self):
        enter = self.surroundings.enter_context
        enter(patch.multiple(torch, Generator=Generator, autocast=Autocast))
        optimizers = import_module("torch.optim.optimizer")  # its fused AdamW checks the device
        enter(
            patch.object(optimizers, "_get_fused_kernels_supported_devices", lambda: DEVICE_TYPES)
        )
        enter(Kernels(self.waits, self.copies))
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self.surroundings.close()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        """Tensors from lists are made below the dispatcher, so they are made here instead."""
        kwargs = kwargs or {}
        there = kwargs.get("device") == DEVICE or any(isinstance(x, Remote) for x in args)
        generator = kwargs.get("generator")
        if there and generator is not None and not getattr(generator, "is_remote", False):
            raise RuntimeError("a CPU's generator cannot fill a tensor on another device")
        if function is torch.tensor and kwargs.get("device"):
            return function(*args, **kwargs | {"device": None}).to(kwargs["device"])
        if function is torch.Tensor.new_tensor:
            return torch.tensor(args[1], dtype=args[0].dtype).to(args[0].device)
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.tensor(x).long() if isinstance(x, list) else x for x in parts)
            values = [
                torch.as_tensor(x, dtype=getattr(x, "dtype", args[0].dtype)) for x in args[2:]
            ]
            return function(args[0], index, *values)
        return function(*args, **kwargs)
