"""The general path: makes one description of an operator work in every way that PyTorch can run it.

Each operator's derivative is another operator, so all orders and modes come from one autograd function. The adapter,
where it is loaded, lies over these kernels and takes the plain tensors.
"""

import abc
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from millpond import _core, _counts
from millpond._torch import internals, outlines, runtime

Saved: TypeAlias = Sequence[Tensor | None]
Gradients: TypeAlias = Sequence[Tensor | None]
Output = TypeVar("Output", Tensor, tuple[Tensor, Tensor], list[Tensor])


class Derivative(NamedTuple):
    """What a call leaves for autograd. Its functions may hold no tensor: hooks must see all that is kept."""

    saved: Saved
    backward: Callable[[Tensor, Saved, Sequence[bool]], Gradients]  # (first output's gradient, saved, inputs wanted)
    jvp: Callable[[Sequence[Tensor], Saved], Tensor]  # (inputs' tangents, saved) to the first output's tangent


def unary(saved: Saved, backward: Callable[..., Tensor], jvp: Callable[..., Tensor]) -> Derivative:
    """For an operator of one input. Both functions take the gradient or the tangent, and then the saved tensors."""
    return Derivative(saved, lambda grad, kept, _: [backward(grad, *kept)], lambda of, kept: jvp(of[0], *kept))


class Primitive(abc.ABC, Generic[Output]):
    """One call of an operator. The constructor takes the schema's arguments."""

    schema: ClassVar[str]  # Programs that users exported name these, so none may ever change.
    family: ClassVar[str]
    is_in_adapter: ClassVar[bool] = True
    inputs: Sequence[Tensor]  # Those that keep the output in autograd's graph.

    @abc.abstractmethod
    def compute(self, runtime: _core.Runtime) -> Output:
        """Calls the core. A second output that was not asked for may be None."""

    @abc.abstractmethod
    def fake(self) -> Output:
        """Outputs of the right shape, dtype and strides."""

    @abc.abstractmethod
    def derivative(self, output: Output) -> Derivative: ...

    @abc.abstractmethod
    def over_batch(self) -> Output:
        """For vmap: the outputs, where every tensor has one more axis in front."""

    def train(self, run: Callable[[], Output]) -> tuple[Output, Derivative]:
        output = run()
        return output, self.derivative(output)


class Composite(NamedTuple):
    """An operator made of others, by which the adapter calls the general path."""

    schema: str
    function: Callable[..., object]
    is_in_adapter: bool = True


def needs_gradient(*tensors: Tensor | None) -> bool:
    for tensor in tensors:
        if tensor is not None and tensor.requires_grad:
            return torch.is_grad_enabled() and (torch.compiler.is_compiling() or not internals.is_below_autograd())
    return False


def same_library(name: str, argument: object) -> Tensor:
    if not isinstance(argument, Tensor):
        raise TypeError(
            f"{name}: it was given a torch.Tensor and a {type(argument).__module__}.{type(argument).__name__}, but all "
            "arrays must be of one library. Convert the second, as by torch.as_tensor or torch.from_dlpack"
        )
    return argument


def for_any_later_call(index: Tensor) -> contextlib.AbstractContextManager[object]:
    """What is made within is no inference tensor, which could not be saved for a backward pass."""
    leaves = not torch.compiler.is_compiling() and torch.is_inference_mode_enabled() and internals.are_plain(index)
    return torch.inference_mode(False) if leaves else contextlib.nullcontext()


def absent(like: Tensor) -> Tensor:
    """Stands for a second output that was not asked for. No real one has a single axis of length 0 and this dtype."""
    return like.new_empty(0, dtype=torch.int8)


def is_present(second: Tensor) -> bool:
    return second.dtype != torch.int8


def tensors_in(args: Sequence[object]) -> list[Tensor]:
    flat = (each for arg in args for each in (arg if isinstance(arg, list) else [arg]))
    return [each for each in flat if isinstance(each, Tensor)]


_Result = TypeVar("_Result")


def shown_to_modes(show: Callable[[], object], serve: Callable[[], _Result]) -> _Result:
    """Dispatch modes see the call that they expect, and autograd saves what it would without them."""
    with torch.no_grad():
        show()
    with internals.without_modes():
        return serve()


class Millpond(internals.SingleLevelFunction):  # type: ignore[misc, valid-type]
    """It runs within the dispatcher, as stock's derivatives do, and so serves one level of torch.func at a time."""

    _compiled_autograd_key = staticmethod(internals.compiled_autograd_key)

    @staticmethod
    def forward(ctx: Any, train: Callable[[], tuple[object, Derivative]], *_: Tensor) -> object:
        output, derivative = train()
        ctx.rules = derivative._replace(saved=())
        ctx.outputs = 1 if isinstance(output, Tensor) else len(output)  # type: ignore[arg-type]
        ctx.save_for_backward(*derivative.saved)
        if internals.forward_mode_is_active():
            ctx.save_for_forward(*derivative.saved)
        ctx.set_materialize_grads(internals.forward_mode_is_active())
        return tuple(output) if isinstance(output, list) else output

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[1:]
        return None, *([None] * len(wanted) if grad is None else ctx.rules.backward(grad, ctx.saved_tensors, wanted))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor) -> tuple[Tensor | None, ...]:
        with internals.set_forward_mode_enabled(True):  # For outer levels; this one's tangents are taken off.
            saved = [None if each is None else forward_ad.unpack_dual(each).primal for each in ctx.saved_tensors]
            return ctx.rules.jvp(tangents, saved), *[None] * (ctx.outputs - 1)


def _on_device(kind: type[Primitive[Any]], *args: object) -> object:
    call = kind(*args)
    output = call.compute(runtime.runtime_for(kind.family, tensors_in(args)[0]))
    return (output[0], absent(output[0])) if isinstance(output, tuple) and output[1] is None else output


def _from_compiled_graph(kind: type[Primitive[Any]], name: str, *args: object) -> object:
    _counts.general.served[name] += 1
    return _on_device(kind, *args)


def _without_data(kind: type[Primitive[Any]], *args: object) -> object:
    if (examples := outlines.outlines_of(args)) is not None:
        kind(*examples).compute(runtime.NATIVE)  # Refuses what a device would.
    return kind(*args).fake()


def _on_autograd(
    kind: type[Primitive[Any]], operator: internals.Operator, keys: internals.KeySet, *args: object
) -> object:
    if internals.is_compiler_tracing(*tensors_in(args)):
        operator = operator.overloadpacket.compiled
    call, run = kind(*args), functools.partial(internals.redispatch_below_autograd, operator, keys, args)
    reverse, forward = torch.is_grad_enabled(), internals.is_forward_mode_enabled()
    if not (reverse and any(each.requires_grad for each in call.inputs)) and not (
        call.inputs and internals.forward_mode_is_active()
    ):
        return run()
    if internals.may_be_recomputed_unwatched(*tensors_in(args)):
        return shown_to_modes(run, lambda: operator(*args))

    def train() -> tuple[object, Derivative]:
        with internals.differentiating(reverse, forward), internals.below_autograd():
            return call.train(run)

    with internals.enable_single_level_autograd_function():
        output = Millpond.apply(train, *call.inputs)  # type: ignore[attr-defined]
    return list(output) if kind.schema.endswith("[]") else output


def _under_vmap(kind: type[Primitive[Any]], info: Any, in_dims: Sequence[Any], *args: object) -> tuple[object, object]:
    def batch_first(arg: object, dim: Any) -> object:
        if isinstance(arg, Tensor):
            return arg.expand(info.batch_size, *arg.shape) if dim is None else arg.movedim(dim, 0)
        return list(map(batch_first, arg, dim)) if isinstance(arg, list) and tensors_in(arg) else arg

    output = kind(*map(batch_first, args, in_dims)).over_batch()
    return output, (0, 0 if is_present(output[1]) else None) if isinstance(output, tuple) else 0


def define(library: torch.library.Library, description: type[Primitive[Any]] | Composite) -> str:
    """Returns the operator's name."""
    if isinstance(description, Composite):
        name: str = library.define(description.schema)
        for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
            library.impl(name, description.function, key)
        return name
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
    name = library.define(description.schema, tags=tags)
    # The same under another name, so that the calls of compiled graphs can be counted. No saved program holds it.
    # torch could not remove two overloads of one signature, hence an argument that is never given.
    schema = description.schema.replace("(", ".compiled(", 1).replace(") ->", ", *, bool unused=False) ->")
    compiled = library.define(schema, tags=tags) + ".compiled"
    operator = getattr(torch.ops.millpond, name).default
    library.impl(name, functools.partial(_on_device, description), "CompositeExplicitAutograd")
    library.impl(name, functools.partial(_on_autograd, description, operator), "Autograd", with_keyset=True)
    torch.library.register_fake(operator, functools.partial(_without_data, description), lib=library)
    torch.library.register_vmap(operator, functools.partial(_under_vmap, description), lib=library)
    library.impl(compiled, functools.partial(_from_compiled_graph, description, name), "CompositeExplicitAutograd")
    library.impl(compiled, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"millpond::{compiled}", functools.partial(_without_data, description), lib=library)
    return name
