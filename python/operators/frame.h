// What every operator does around its call of the core: names it, allocates, and hands refusals to the caller.
#pragma once

#include "operators/operators.h"
#include "runtime/call.h"

namespace millpond::operators {

inline void accept(Caller& caller, const Status& status) {
  if (!status.ok()) caller.refuse(status.code(), status.message().c_str());
}

void* allocate_workspace(Caller& caller, std::size_t bytes);

// `body` may refuse by `require`.
template <class Body>
void as_operator(Caller& caller, const char* name, Body&& body) {
  caller.context.operator_name = name;
  caller.context.workspace = [&caller](std::size_t bytes) { return allocate_workspace(caller, bytes); };
  accept(caller, public_call(caller.context, name, body));
}

TensorView allocate(Caller& caller, Result result, const Dims& shape, const Dims& strides, DType dtype);

inline TensorView allocate(Caller& caller, Result result, const Dims& shape, DType dtype) {
  return allocate(caller, result, shape, contiguous_strides(shape), dtype);
}

// As PyTorch judges an [N, C, ...] tensor: from the channels outwards, each stride spans the axes before it. Ties go to
// contiguous.
bool looks_channels_last(const ConstTensorView& tensor);

// `before` followed by `output_size`.
Dims with_output_size(Dims before, const Dims& output_size);

bool is_large(const Dims& shape);

// A dry run of `operation(context, result)` if the result is large, so that a refusal does not have to allocate it.
template <class Operation>
void check_before_allocating(Caller& caller, const Dims& shape, DType dtype, Operation&& operation) {
  if (!is_large(shape)) return;
  const TensorView result{unallocated(), dtype, shape, contiguous_strides(shape)};
  dry_run_of(caller.context, [&](const Context& dry) { accept(caller, operation(dry, result)); });
}

}  // namespace millpond::operators
