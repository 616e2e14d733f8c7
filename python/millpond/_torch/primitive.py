"""Makes one description of an operator work in every way that PyTorch can run it.

A description is a class of static methods over the operator's flat arguments:

    compute(*args)                    calls the core, on plain tensors
    fake(*args)                       gives outputs of the right shape, dtype and strides
    save(ctx, args, output)           keeps what the two rules below need, and returns the tensors among it
    backward(ctx, saved, grad)        the gradients of the leading arguments, from that of the first output
    jvp(ctx, saved, *tangents)        the outputs' tangents
    vmap(size, in_dims, *args)        the outputs, batched along axis 0

Plain tensors skip the dispatcher, since on small inputs it would cost more than the kernel.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from millpond._torch import internals

_library = torch.library.Library("millpond", "DEF")


def needs_gradient(*tensors: Tensor | None) -> bool:
    for tensor in tensors:
        if tensor is not None and tensor.requires_grad:
            return torch.is_grad_enabled() and (torch.compiler.is_compiling() or not internals.is_below_autograd())
    return False


def batch_first(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def _as_outputs(output: Any) -> Any:
    """An operator may return a list, but autograd only looks inside tuples."""
    return tuple(output) if isinstance(output, list) else output


def _function(name: str, **methods: Callable[..., Any]) -> Any:
    members = {method: staticmethod(body) for method, body in methods.items()}
    return type(name, (torch.autograd.Function,), members | {"generate_vmap_rule": "jvp" in methods})


def _gradients(rules: Any, ctx: Any, grad: Tensor | None, count: int) -> tuple[Tensor | None, ...]:
    leading = () if grad is None else rules.backward(ctx, ctx.saved_tensors, grad)
    return *leading, *(None,) * (count - len(leading))


def _lean_function(rules: Any, tensors_among: Callable[[Sequence[Any]], Sequence[Any]]) -> Callable[..., Any]:
    """For plain tensors. It takes all arguments as one, and then those that are tensors: autograd inspects each."""

    def forward(ctx: Any, args: Sequence[Any], *_: Tensor) -> Any:
        output = _as_outputs(rules.compute(*args))
        ctx.count = len(args)
        ctx.save_for_backward(*rules.save(ctx, args, output))
        ctx.set_materialize_grads(False)
        return output

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *tensors_among(_gradients(rules, ctx, grads[0], ctx.count))

    return internals.plain_apply(_function(rules.__name__, forward=forward, backward=backward))


def _general_function(rules: Any, operator: Callable[..., Any]) -> Any:
    """For torch.func and forward mode."""

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        saved = rules.save(ctx, inputs, output)
        ctx.count = len(inputs)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)

    return _function(
        rules.__name__,
        forward=lambda *args: _as_outputs(operator(*args)),
        setup_context=setup_context,
        backward=lambda ctx, *grads: _gradients(rules, ctx, grads[0], ctx.count),
        jvp=lambda ctx, *tangents: rules.jvp(ctx, ctx.saved_tensors, *tangents),
    )


def primitive(rules: Any, schema: str, listed_from: int | None = None) -> Callable[..., Any]:
    """Defines an operator in `torch.ops.millpond` and returns the function to call.

    A schema starts with its tensors. The flat arguments from `listed_from` on are its last argument, a list.
    """

    def flat(args: Sequence[Any]) -> Sequence[Any]:
        return args if listed_from is None else (*args[:listed_from], *args[listed_from])

    def nested(args: Sequence[Any]) -> Sequence[Any]:
        return args if listed_from is None else (*args[:listed_from], list(args[listed_from:]))

    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    overload = getattr(torch.ops.millpond, name).default
    leading = len(re.findall(r"Tensor\?? ", schema))

    def tensors_among(args: Sequence[Any]) -> Sequence[Any]:
        return args[:leading] if listed_from is None else (*args[:leading], *args[listed_from:])

    lean = _lean_function(rules, tensors_among)
    general = _general_function(rules, lambda *args: overload(*nested(args)))
    compute = rules.compute

    def kernel(*args: Any) -> Any:
        output = compute(*flat(args))
        if isinstance(output, tuple) and output[1] is None:  # An operator must return a tensor.
            return output[0], absent(output[0])
        return output

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.count = len(flat(inputs))
        ctx.save_for_backward(*rules.save(ctx, flat(inputs), output))

    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        return tuple(nested(_gradients(rules, ctx, grads[0], ctx.count)))

    def vmap(info: Any, in_dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
        output = rules.vmap(info.batch_size, flat(in_dims), *flat(args))
        if isinstance(output, tuple):
            return (output[0], absent(output[0]) if output[1] is None else output[1]), (0, _batch_dim(output[1]))
        return output, 0

    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(overload, lambda *args: rules.fake(*flat(args)), lib=_library)
    torch.library.register_autograd(overload, backward, setup_context=setup_context, lib=_library)
    torch.library.register_vmap(overload, vmap, lib=_library)

    def call(*args: Any) -> Any:
        if not torch.compiler.is_compiling() and internals.are_plain(*(tensors := tensors_among(args))):
            return lean(args, *tensors) if needs_gradient(*tensors) else compute(*args)
        return general.apply(*args) if internals.transforms_are_active() else overload(*nested(args))

    return call


def absent(like: Tensor) -> Tensor:
    """Stands for a second output that was not asked for. No real one has a single axis of length 0 and this dtype."""
    return like.new_empty(0, dtype=torch.int8)


def is_present(second: Tensor | None) -> bool:
    return second is not None and second.dtype != torch.int8


def _batch_dim(second: Tensor | None) -> int | None:
    return 0 if is_present(second) else None
