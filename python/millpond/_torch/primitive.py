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

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from millpond._torch import internals

_library = torch.library.Library("millpond", "DEF")


def needs_gradient(*values: Any) -> bool:
    if torch.is_grad_enabled():
        for value in values:
            if isinstance(value, Tensor) and value.requires_grad:
                return torch.compiler.is_compiling() or not internals.is_below_autograd()
    return False


def batch_first(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def _as_outputs(output: Any) -> Any:
    """An operator may return a list, but autograd only looks inside tuples."""
    return tuple(output) if isinstance(output, list) else output


def _functions(name: str, rules: Any, operator: Callable[..., Any]) -> tuple[Any, Any]:
    """Two autograd functions: a lean one, and one for torch.func and forward mode."""

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        saved = rules.save(ctx, inputs, output)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)

    def lean_forward(ctx: Any, *args: Any) -> Any:
        output = _as_outputs(rules.compute(*args))
        ctx.save_for_backward(*rules.save(ctx, args, output))
        ctx.set_materialize_grads(False)
        return output

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        leading = () if grads[0] is None else rules.backward(ctx, ctx.saved_tensors, grads[0])
        return (*leading, *(None,) * (len(ctx.needs_input_grad) - len(leading)))

    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        return rules.jvp(ctx, ctx.saved_tensors, *tangents)

    def function(**methods: Callable[..., Any]) -> Any:
        members = {method: staticmethod(body) for method, body in methods.items()}
        return type(name, (torch.autograd.Function,), members | {"generate_vmap_rule": "jvp" in methods})

    return (
        function(forward=lean_forward, backward=backward),
        function(
            forward=lambda *args: _as_outputs(operator(*args)), setup_context=setup_context, backward=backward, jvp=jvp
        ),
    )


def primitive(rules: Any, schema: str, listed_from: int | None = None) -> Callable[..., Any]:
    """Defines an operator in `torch.ops.millpond` and returns the function to call.

    The flat arguments from `listed_from` on are the schema's last argument, a list of tensors.
    """

    def flat(args: Sequence[Any]) -> Sequence[Any]:
        return args if listed_from is None else (*args[:listed_from], *args[listed_from])

    def nested(args: Sequence[Any]) -> Sequence[Any]:
        return args if listed_from is None else (*args[:listed_from], list(args[listed_from:]))

    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    overload = getattr(torch.ops.millpond, name).default
    lean, general = _functions(rules.__name__, rules, lambda *args: overload(*nested(args)))
    compute = rules.compute

    def kernel(*args: Any) -> Any:
        output = compute(*flat(args))
        if isinstance(output, tuple) and output[1] is None:  # An operator must return a tensor.
            return output[0], absent(output[0])
        return output

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.flat_count = len(flat(inputs))
        ctx.save_for_backward(*rules.save(ctx, flat(inputs), output))

    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        leading = rules.backward(ctx, ctx.saved_tensors, grads[0])
        return tuple(nested((*leading, *(None,) * (ctx.flat_count - len(leading)))))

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
        if not torch.compiler.is_compiling() and internals.are_plain(*args):
            return lean.apply(*args) if needs_gradient(*args) else compute(*args)
        return general.apply(*args) if internals.transforms_are_active() else overload(*nested(args))

    return call


def absent(like: Tensor) -> Tensor:
    """Stands for a second output that was not asked for. No real one has a single axis of length 0 and this dtype."""
    return like.new_empty(0, dtype=torch.int8)


def is_present(second: Tensor | None) -> bool:
    return second is not None and second.dtype != torch.int8


def _batch_dim(second: Tensor | None) -> int | None:
    return 0 if is_present(second) else None
