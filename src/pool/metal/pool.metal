// Entry points of pooling. Not yet run on Apple hardware.
#include "runtime/metal/entry.h"

#include "pool/portable/max.h"
#include "pool/portable/sums.h"
#include "pool/portable/unpool.h"

// For: floats integers
template <class T>
kernel void run_max_pool_forward(device const T* input, device const T* samples, device T* output, device Byte* places,
                                 device Long* indices, device pool::Best<T>* parts,
                                 MP_LAUNCH(WithSharing<pool::Params>)) {
  MP_RUN_GROUP(pool::max_pool_forward, Meeting<pool::Best<T>>, input, samples, output, places, indices, parts);
}

// For: floats
template <class T>
kernel void run_max_pool_backward(device const T* grad_output, device const Byte* places, device const Long* indices,
                                  device T* grad_input, device float* parts, MP_LAUNCH(WithSharing<pool::Params>)) {
  MP_RUN_GROUP(pool::max_pool_backward, Meeting<float>, grad_output, places, indices, grad_input, parts);
}

// For: sizes
template <class T>
kernel void run_max_pool_select(device const T* input, device const Byte* places, device const Long* indices,
                                device T* output, MP_LAUNCH(pool::Params)) {
  MP_RUN(pool::max_pool_select, input, places, indices, output);
}

// For: floats int64
template <class T>
kernel void run_avg_pool_forward(device const T* input, device T* output, device Wide<T>* parts,
                                 MP_LAUNCH(WithSharing<pool::Params>)) {
  MP_RUN_GROUP(pool::avg_pool_forward, Meeting<Wide<T>>, input, output, parts);
}

// For: floats
template <class T>
kernel void run_avg_pool_backward(device const T* grad_output, device T* grad_input, device float* parts,
                                  MP_LAUNCH(WithSharing<pool::Params>)) {
  MP_RUN_GROUP(pool::avg_pool_backward, Meeting<float>, grad_output, grad_input, parts);
}

// For: floats
template <class T>
kernel void run_lp_pool_forward(device const T* input, device T* output, device float* parts,
                                MP_LAUNCH(WithSharing<pool::Params>)) {
  MP_RUN_GROUP(pool::lp_pool_forward, Meeting<float>, input, output, parts);
}

// For: floats
template <class T>
kernel void run_lp_pool_factors(device const T* grad_output, device const T* input, device float* factors,
                                device float* parts, MP_LAUNCH(WithSharing<pool::Params>)) {
  MP_RUN_GROUP(pool::lp_pool_factors, Meeting<float>, grad_output, input, factors, parts);
}

// For: floats
template <class T>
kernel void run_lp_pool_backward(device const float* factors, device const T* input, device T* grad_input,
                                 device float* parts, MP_LAUNCH(WithSharing<pool::Params>)) {
  MP_RUN_GROUP(pool::lp_pool_backward, Meeting<float>, factors, input, grad_input, parts);
}

// For: int32
template <class T>
kernel void run_unpool_clear(device unsigned* claims, MP_LAUNCH(pool::Params)) {
  MP_RUN(pool::unpool_clear, claims);
}

// For: int32
template <class T>
kernel void run_unpool_claim(device const Long* indices, device unsigned* claims, device Long* faults,
                             MP_LAUNCH(pool::Params)) {
  MP_RUN(pool::unpool_claim, indices, claims, faults);
}

// For: sizes
template <class T>
kernel void run_unpool_write(device const T* pooled, device const unsigned* claims, device T* unpooled,
                             MP_LAUNCH(pool::Params)) {
  MP_RUN(pool::unpool_write, pooled, claims, unpooled);
}
