// Max unpooling without a sort.
// Owner:      a thread owns one unpooled element.
// Repeatable: pooled elements first claim their targets with an atomic maximum of their number, in any order.
// Cost:       four bytes of workspace for each unpooled element, cleared first.
#include "core/dtype.h"
#include "pool/cuda/kernels.cuh"
#include "pool/portable/unpool.h"
#include "runtime/cuda/launcher.cuh"

namespace millpond::pool {
namespace {

// A claim is 1 + the element's number.
__global__ void atomic_claims(const __grid_constant__ Params p, Long count, const Long* indices, unsigned* claims,
                              cuda::FaultFlag faults) {
  const Long number = cuda::global_thread();
  if (number >= count) return;
  const Long target = unpool_target(indices, faults, &p, number);
  if (target >= 0)
    atomicMax(&claims[number / output_plane(&p) * input_plane(&p) + target], static_cast<unsigned>(number + 1));
}

template <class T>
__global__ void write_claims(const __grid_constant__ Params p, Long count, const T* pooled, const unsigned* claims,
                             T* unpooled) {
  if (cuda::global_thread() >= count) return;
  const Five at = input_at(&p, cuda::global_thread());
  const unsigned claim = claims[(at.n * p.channels + at.c) * input_plane(&p) + flat_index(&p, at)];
  unpooled[offset_of(at, p.input)] = claim > 0 ? pooled[offset_of(pooled_element(&p, claim - 1), p.output)] : T(0);
}

void run(const Context& context, const Problem& problem) {
  constexpr int kThreads = 256;
  unsigned* claims = nullptr;
  carve_workspace(context, [&](Carver& carver) { claims = carver.take<unsigned>(problem.inputs()); });
  cuda::clear(context, claims, problem.inputs() * sizeof *claims);
  cuda::launch(context, atomic_claims, cuda::grid_for(problem.outputs(), kThreads), problem.params, problem.outputs(),
               problem.indices(), claims, cuda::fault_flag(context));
  with_type_of_size(size_of(problem.dtype), [&](auto element) {
    using T = decltype(element);
    cuda::launch(context, write_claims<T>, cuda::grid_for(problem.inputs(), kThreads), problem.params, problem.inputs(),
                 typed<T>(problem.source), claims, typed<T>(problem.result));
  });
}

}  // namespace

const Kernel<Problem> kAtomicClaims = {"atomic_claims", always, run};

}  // namespace millpond::pool
