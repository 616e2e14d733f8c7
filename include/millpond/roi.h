// Pooling over boxes on a feature map, with any strides.
#pragma once

#include <optional>
#include <vector>

#include "millpond/context.h"
#include "millpond/tensor.h"

namespace millpond {

enum class RoiMethod {
  kAlign,         ///< The mean of a bin's interpolated samples. Also for [N, C, D, H, W] maps.
  kAlignMax,      ///< The largest of them.
  kAlignRotated,  ///< Their mean, in a rotated box.
  kPool,          ///< The largest pixel of a bin whose edges are rounded.
  kPsAlign,       ///< kAlign, aligned, where each bin reads channels of its own.
  kPsPool,        ///< The mean of a rounded bin, where each bin reads channels of its own.
};

inline constexpr int kMaxSamplingRatio = 256;
inline constexpr int kMaxPyramidLevels = 8;

struct RoiParams {
  RoiMethod method = RoiMethod::kAlign;
  /// Map pixels per unit of box coordinate, for each map. Several maps are a pyramid, finest first, for kAlign only.
  std::vector<double> spatial_scales = {1.0};
  int sampling_ratio = 0;  ///< Samples per bin along each axis; 0 or less means ceil(bin size).
  bool aligned = false;    ///< Shift the scaled box by -0.5, onto pixel centres.
  bool clockwise = false;  ///< The direction of a rotated box's angle.
  /// In a pyramid, a box uses map floor(canonical_map + log2(sqrt(area) / canonical_size) + 1e-6), held within range.
  double canonical_size = 224;
  int canonical_map = 2;
};

/// A box with a NaN or infinite coordinate gives NaN and sends no gradient. Cost is bounded by the map, not the box.
/// @param maps     Each [N, C, H, W], floating-point.
/// @param boxes    [K, 5] rows of (image, x1, y1, x2, y2); [K, 6] of (image, cx, cy, w, h, radians) if rotated;
///                 [K, 7] of (image, x1, y1, z1, x2, y2, z2) in 3-D. The map's dtype, or float32 for a 16-bit map.
/// @param output   [K, C, bins...], contiguous. Position-sensitive methods have C / bins channels.
/// @param winners  For kPool and kAlignMax: contiguous int32 in the shape of `output`, for the backward pass.
Status roi_forward(const Context& context, const std::vector<ConstTensorView>& maps, const ConstTensorView& boxes,
                   const RoiParams& params, const TensorView& output,
                   const std::optional<TensorView>& winners = std::nullopt);

/// The gradient of each map, fully overwritten. `grad_output` may have any strides.
Status roi_backward(const Context& context, const ConstTensorView& grad_output, const ConstTensorView& boxes,
                    const RoiParams& params, const std::vector<TensorView>& grad_maps,
                    const std::optional<ConstTensorView>& winners = std::nullopt);

}  // namespace millpond
