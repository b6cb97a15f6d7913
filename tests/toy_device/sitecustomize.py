"""Gives torch a device of the type "toy", written in Python. It keeps its tensors on the CPU.

Like some real cards it has no float64, no streams, no graphs and no Triton.
"""

import sys

if "harness.process.server" in " ".join(sys.orig_argv):
    import torch
    from torch.utils._pytree import tree_map
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    _setup_privateuseone_for_python_backend("toy")
    TOY = torch.device("toy", 0)

    class OnToy(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        def __new__(cls, held):
            if held.dtype == torch.float64:
                raise TypeError("toy has no float64")
            layout = (held.shape, held.stride(), held.storage_offset())
            made = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=held.dtype, device=TOY)
            made.held = held
            return made

        def tolist(self):
            return self.held.tolist()

        @classmethod
        def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
            def unwrapped(value):
                is_foreign = type(value) is torch.Tensor and value.dim()
                if is_foreign and operator is not torch.ops.aten.copy_.default:
                    raise RuntimeError(f"{operator} got tensors on two devices")
                return value.held if isinstance(value, OnToy) else value

            kwargs = dict(kwargs or {})
            stays = kwargs.pop("device", TOY).type == "toy"
            result = operator(*tree_map(unwrapped, args), **tree_map(unwrapped, kwargs))
            if operator._schema.is_mutable:
                return kwargs.get("out", args[0])
            return tree_map(lambda r: OnToy(r) if stays and torch.is_tensor(r) else r, result)

    def factory(operator):
        def make(*args, **kwargs):
            return OnToy(operator(*args, **{**kwargs, "device": "cpu"}))

        return make

    LIBRARY, aten = torch.library.Library("aten", "IMPL"), torch.ops.aten
    for each in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.default):
        LIBRARY.impl(each, factory(each), "PrivateUse1")
