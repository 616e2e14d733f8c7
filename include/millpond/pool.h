// Pooling over the last one, two or three axes of an [N, C, ...] or [C, ...] tensor, with any strides.
#pragma once

#include <cstdint>
#include <optional>

#include "millpond/context.h"
#include "millpond/tensor.h"

namespace millpond {

enum class WindowRule {
  kSliding,     ///< `padding` has one value per axis for both ends, at most half the kernel.
  kPadded,      ///< `padding` has a (before, after) pair per axis, of any size.
  kSame,        ///< Pads to ceil(length / stride) outputs; an odd total puts the extra element at the end.
  kAdaptive,    ///< `output_size` windows that cover the axis.
  kFractional,  ///< `output_size` windows of `kernel_size`, placed by random samples. Max pooling only.
};

/// Where the windows lie. A list has one value per pooled axis, or one for all of them.
struct PoolWindows {
  int rank = 2;  ///< The number of pooled axes.
  WindowRule rule = WindowRule::kSliding;
  Dims kernel_size;
  Dims stride;    ///< Empty means kernel_size.
  Dims padding;   ///< Empty means 0.
  Dims dilation;  ///< Empty means 1.
  Dims output_size;
  bool ceil_mode = false;  ///< Keep a last window that hangs over the end.
};

struct AverageDivisor {
  bool count_include_pad = true;
  std::optional<std::int64_t> divisor_override;
};

struct PoolShape {
  Dims output;
  bool byte_positions = false;  ///< Whether max_pool can record its winners as uint8.
};

/// Checks `windows` against an input's shape and gives the shape of the output.
Status pool_shape(const Context& context, const Dims& input_shape, const PoolWindows& windows, PoolShape& shape);

/// The largest element of each window, for any dtype. The first of equal values wins, and NaN beats everything.
/// @param positions  If given, receives each winner, in the shape of `output`. As int64 it is the flat index within
///                   the channel, or -1 for a window of padding alone. As uint8 it is only good for the two
///                   functions below.
/// @param samples    For fractional windows: [N, C, rank] in [0, 1), ordered (W, H) in 2-D and (D, H, W) in 3-D.
Status max_pool(const Context& context, const ConstTensorView& input, const PoolWindows& windows,
                const TensorView& output, const std::optional<TensorView>& positions = std::nullopt,
                const std::optional<ConstTensorView>& samples = std::nullopt);

/// Sends each gradient to its window's winner. `grad_input` is fully overwritten.
Status max_pool_backward(const Context& context, const ConstTensorView& grad_output, const ConstTensorView& positions,
                         const PoolWindows& windows, const TensorView& grad_input);

/// Reads `input` at winners found earlier: the transpose of max_pool_backward, and so the second derivative.
Status max_pool_select(const Context& context, const ConstTensorView& input, const ConstTensorView& positions,
                       const PoolWindows& windows, const TensorView& output);

/// The mean of each window, for floats and int64, which truncates toward zero.
Status avg_pool(const Context& context, const ConstTensorView& input, const PoolWindows& windows,
                const AverageDivisor& divisor, const TensorView& output);

Status avg_pool_backward(const Context& context, const ConstTensorView& grad_output, const PoolWindows& windows,
                         const AverageDivisor& divisor, const TensorView& grad_input);

/// (sum of x^norm)^(1 / norm) over each window, without absolute values. `norm` is finite and not 0. Padding counts
/// as zeros, and a window that hangs over the end is scaled up to the whole kernel.
Status lp_pool(const Context& context, const ConstTensorView& input, const PoolWindows& windows, double norm,
               const TensorView& output);

Status lp_pool_backward(const Context& context, const ConstTensorView& grad_output, const ConstTensorView& input,
                        const PoolWindows& windows, double norm, const TensorView& grad_input);

/// Fills `output` with zeros and each element of `input` at its int64 index, which is flat within the last `rank`
/// axes. Of elements that share an index, the last in row-major order is kept.
Status max_unpool(const Context& context, const ConstTensorView& input, const ConstTensorView& indices, int rank,
                  const TensorView& output);

/// Every element takes the gradient at its index.
Status max_unpool_backward(const Context& context, const ConstTensorView& grad_output, const ConstTensorView& indices,
                           int rank, const TensorView& grad_input);

}  // namespace millpond
