// Entry points of the scatter reductions. Not yet run on Apple hardware.
#include "runtime/metal/entry.h"

#include "scatter/portable/backward.h"
#include "scatter/portable/extremes.h"
#include "scatter/portable/forward.h"
#include "scatter/portable/subscripts.h"

// For: int32
template <class T>
kernel void run_scatter_keys(device const int* index32, device const Long* index64, device unsigned* keys,
                             device unsigned* numbers, device Long* faults, MP_LAUNCH(scatter::Keying)) {
  MP_RUN(scatter::scatter_keys, index32, index64, keys, numbers, faults);
}

// For: int32
template <class T>
kernel void run_scatter_starts(device const unsigned* keys, device unsigned* starts, MP_LAUNCH(scatter::Params)) {
  MP_RUN(scatter::scatter_starts, keys, starts);
}

// For: floats integers
template <class T>
kernel void run_scatter_chunks(device const T* src, device const unsigned* keys, device const unsigned* order,
                               device scatter::Partial<Wide<T>>* chunks, MP_LAUNCH(scatter::Params)) {
  MP_RUN(scatter::scatter_chunks, src, keys, order, chunks);
}

// For: floats integers
template <class T>
kernel void run_scatter_groups(device const T* self, device const T* src, device const unsigned* keys,
                               device const unsigned* order, device const unsigned* starts,
                               device const scatter::Partial<Wide<T>>* chunks, device T* out, device unsigned* tallies,
                               device Wide<T>* factors, MP_LAUNCH(scatter::Params)) {
  MP_RUN(scatter::scatter_groups, self, src, keys, order, starts, chunks, out, tallies, factors);
}

// For: int32
template <class T>
kernel void run_scatter_clear_extremes(device unsigned* table, MP_LAUNCH(scatter::Params)) {
  MP_RUN(scatter::scatter_clear_extremes, table);
}

// For: floats integers
template <class T>
kernel void run_scatter_raise_extremes(device const T* src, device const int* index32, device const Long* index64,
                                       device unsigned* table, device Long* faults, MP_LAUNCH(scatter::Params)) {
  MP_RUN(scatter::scatter_raise_extremes, src, index32, index64, table, faults);
}

// For: floats integers
template <class T>
kernel void run_scatter_claim_extremes(device const T* src, device const int* index32, device const Long* index64,
                                       device unsigned* table, device Long* faults, MP_LAUNCH(scatter::Params)) {
  MP_RUN(scatter::scatter_claim_extremes, src, index32, index64, table, faults);
}

// For: floats integers
template <class T>
kernel void run_scatter_write_extremes(device const T* self, device const T* src, device const unsigned* table,
                                       device T* out, device unsigned* tallies, device Wide<T>* factors,
                                       MP_LAUNCH(scatter::Params)) {
  MP_RUN(scatter::scatter_write_extremes, self, src, table, out, tallies, factors);
}

// For: floats integers
template <class T>
kernel void run_scatter_src_gradient(device const T* grad_out, device const T* src, device const T* out,
                                     device const int* index32, device const Long* index64, device const unsigned* plan,
                                     device const unsigned* tallies, device const Wide<T>* factors, device T* grad_src,
                                     device Long* faults, MP_LAUNCH(scatter::Params)) {
  MP_RUN(scatter::scatter_src_gradient, grad_out, src, out, index32, index64, plan, tallies, factors, grad_src, faults);
}

// For: floats
template <class T>
kernel void run_scatter_self_gradient(device const T* grad_out, device const T* self, device const T* out,
                                      device const unsigned* tallies, device const Wide<T>* factors,
                                      device T* grad_self, MP_LAUNCH(scatter::Params)) {
  MP_RUN(scatter::scatter_self_gradient, grad_out, self, out, tallies, factors, grad_self);
}

// For: int32
template <class T>
kernel void run_scatter_subscripts(device const int* first32, device const Long* first64, device const int* second32,
                                   device const Long* second64, device Long* places, device Long* faults,
                                   MP_LAUNCH(scatter::SubscriptParams)) {
  MP_RUN(scatter::scatter_subscripts, first32, first64, second32, second64, places, faults);
}
