// Scatter reductions: element `src[..., i, ...]` joins the group of `out[..., index[..., i, ...], ...]` along `dim`.
//
// `self`, `index` and `src` have one rank, at least 1, and any strides. Each axis of `index` has the length of that
// of `src`, or, except for `dim`, length 1; so index_add is an index with one long axis. Outside `dim`, `src` is no
// larger than `self`. The index is int32 or int64.
#pragma once

#include <cstdint>
#include <optional>

#include "millpond/context.h"
#include "millpond/tensor.h"

namespace millpond {

enum class Reduce {
  kSum,   ///< Integers wrap; bool is OR.
  kMean,  ///< Integers round down.
  kProd,
  kMax,  ///< NaN wins. Members equal to the result share its gradient.
  kMin,
  kFirstMax,  ///< The first such member of `src` takes the whole gradient. `self` is never included.
  kFirstMin,
  kLogSumExp,  ///< Floats only. `self` is never included.
};

struct ScatterParams {
  int dim = 0;
  Reduce reduce = Reduce::kSum;
  bool include_self = true;  ///< A target that receives nothing keeps `self` either way.
  double alpha = 1;          ///< Scales `src` in a sum of floats.
  std::int64_t integer_alpha = 1;
  /// The output of scatter_plan for the same index, `dim` and shapes. It spares the sort, and `index` is not read.
  std::optional<ConstTensorView> plan;
  bool wraps = false;  ///< A negative index counts from the end of `dim`, as in a subscript.
};

/// The lengths of the contiguous int32 vectors that go with a call.
struct ScatterSizes {
  std::int64_t plan = 0;
  std::int64_t record = 0;
  bool sorts = false;  ///< Whether the call would sort, so that a plan made first costs nothing extra.
};

Status scatter_sizes(const Context& context, const ConstTensorView& self, const ConstTensorView& index,
                     const ConstTensorView& src, const ScatterParams& params, ScatterSizes& sizes);

/// Sorts an index once, for any number of calls.
Status scatter_plan(const Context& context, const Dims& self_shape, const ConstTensorView& index, const Dims& src_shape,
                    int dim, const TensorView& plan);

/// `out` may be `self`, and then the cost does not grow with its size. On the CPU a bad index is refused before
/// anything is written; a GPU skips it and reports it later (see check_errors).
/// @param record  What the backward pass needs. For kFirstMax and kFirstMin it has one value per element of `out`, in
///                row-major order: 1 + the winner's coordinate along `dim`, or 0 if there is none.
Status scatter_reduce(const Context& context, const ConstTensorView& self, const ConstTensorView& index,
                      const ConstTensorView& src, const ScatterParams& params, const TensorView& out,
                      const std::optional<TensorView>& record = std::nullopt);

/// What a backward pass reads of its forward pass. Sums and means need only the record, and only if it is not empty.
struct ScatterSaved {
  std::optional<ConstTensorView> record;
  std::optional<ConstTensorView> src;   ///< For kProd, kMax, kMin and kLogSumExp.
  std::optional<ConstTensorView> out;   ///< For kMax and kMin.
  std::optional<ConstTensorView> self;  ///< For kProd with include_self, if `grad_self` is wanted.
};

/// Writes `grad_src`, in the shape of `src`. For a plain sum this is a gather, and takes any dtype. An index that
/// scatter_reduce would refuse is only met while writing, so `grad_src` then holds no result.
Status scatter_src_backward(const Context& context, const ConstTensorView& grad_out, const ConstTensorView& index,
                            const ScatterSaved& saved, const ScatterParams& params, const TensorView& grad_src);

/// Writes `grad_self`.
Status scatter_self_backward(const Context& context, const ConstTensorView& grad_out, const ConstTensorView& index,
                             const Dims& src_shape, const ScatterSaved& saved, const ScatterParams& params,
                             const TensorView& grad_self);

}  // namespace millpond
