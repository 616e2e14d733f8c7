// Entry points of pooling. Not yet run on Apple hardware.
#include "runtime/metal/entry.h"

#include "pool/portable/max.h"
#include "pool/portable/sums.h"
#include "pool/portable/unpool.h"

// For: floats integers
template <class T>
kernel void run_max_pool_forward(device const T* input, device const T* samples, device T* output, device Byte* places,
                                 device Long* indices, MP_LAUNCH(pool::Params)) {
  MP_RUN(pool::max_pool_forward, input, samples, output, places, indices);
}

// For: floats
template <class T>
kernel void run_max_pool_backward(device const T* grad_output, device const Byte* places, device const Long* indices,
                                  device T* grad_input, MP_LAUNCH(pool::Params)) {
  MP_RUN(pool::max_pool_backward, grad_output, places, indices, grad_input);
}

// For: sizes
template <class T>
kernel void run_max_pool_select(device const T* input, device const Byte* places, device const Long* indices,
                                device T* output, MP_LAUNCH(pool::Params)) {
  MP_RUN(pool::max_pool_select, input, places, indices, output);
}

// For: floats int64
template <class T>
kernel void run_avg_pool_forward(device const T* input, device T* output, MP_LAUNCH(pool::Params)) {
  MP_RUN(pool::avg_pool_forward, input, output);
}

// For: floats
template <class T>
kernel void run_avg_pool_backward(device const T* grad_output, device T* grad_input, MP_LAUNCH(pool::Params)) {
  MP_RUN(pool::avg_pool_backward, grad_output, grad_input);
}

// For: floats
template <class T>
kernel void run_lp_pool_forward(device const T* input, device T* output, MP_LAUNCH(pool::Params)) {
  MP_RUN(pool::lp_pool_forward, input, output);
}

// For: floats
template <class T>
kernel void run_lp_pool_factors(device const T* grad_output, device const T* input, device float* factors,
                                MP_LAUNCH(pool::Params)) {
  MP_RUN(pool::lp_pool_factors, grad_output, input, factors);
}

// For: floats
template <class T>
kernel void run_lp_pool_backward(device const float* factors, device const T* input, device T* grad_input,
                                 MP_LAUNCH(pool::Params)) {
  MP_RUN(pool::lp_pool_backward, factors, input, grad_input);
}

// For: int32
template <class T>
kernel void run_unpool_keys(device const Long* indices, device unsigned* keys, device unsigned* numbers,
                            device Long* faults, MP_LAUNCH(pool::Params)) {
  MP_RUN(pool::unpool_keys, indices, keys, numbers, faults);
}

// For: sizes
template <class T>
kernel void run_unpool_write(device const T* pooled, device const unsigned* keys, device const unsigned* order,
                             device T* unpooled, MP_LAUNCH(pool::Params)) {
  MP_RUN(pool::unpool_write, pooled, keys, order, unpooled);
}
