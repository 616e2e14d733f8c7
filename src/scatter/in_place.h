// A few slices of a tensor whose strides do not reduce to three, updated in place. A stand-in would cost all of it.
#pragma once

#include "scatter/problem.h"

namespace millpond::scatter {

// Returns false, having done nothing, if `problem` is better run as it is. Its index may vary only along `dim`.
bool update_few_slices(const Context& context, Problem problem, const TensorView& self, const ConstTensorView& src,
                       int dim);

}  // namespace millpond::scatter
