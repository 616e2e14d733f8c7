// roi_align and ps_roi_align, forward, with one or two samples along each axis of a bin.
// Owner:      a thread owns one output.
// Repeatable: it adds its samples in a fixed order.
// Cost:       no geometry is shared, so each output pays for its own. But nothing waits at a barrier either.
#include "roi/cuda/box_source.cuh"
#include "roi/cuda/few_samples.cuh"

namespace millpond::roi {
namespace {

constexpr int kThreads = 128;
// Beyond this, a launch that reads the boxes takes less than each thread's reading of its own.
constexpr Long kMostOutputsToReadBoxes = 600000;

struct Numbering {
  cuda::Divider bins, bins_x, channels;
  int outputs;
};

template <class T, int kSamples>
__global__ void __launch_bounds__(kThreads)
    gather_samples(const __grid_constant__ Params p, const __grid_constant__ Tensors<T> tensors,
                   const Numbering numbering) {
  cuda::await_turn();
  const int output = blockIdx.x * kThreads + threadIdx.x;
  if (output >= numbering.outputs) return;
  int number = output;
  const int bin = numbering.bins.peel(number);
  const int channel = numbering.channels.peel(number);
  int row = bin;
  const int column = numbering.bins_x.peel(row);
  const Box<Wide<T>> box = tensors.boxes.at(p, number);
  const Map& map = p.maps[0];
  const NearMap near{int(map.c), int(map.y), int(map.x), map.height, map.width};
  const T* plane = cuda::advanced(tensors.maps[0] + max(box.image, 0) * map.n,
                                  (p.method == kPsAlign ? channel * numbering.bins.divisor + bin : channel) * near.c);
  const Wide<T> mean = mean_of_few<kSamples>(near, box.y, box.x, row, column,
                                             [&](int offset) { return *cuda::advanced(plane, offset); });
  tensors.output[output] = narrow<T>(box.image >= 0 ? mean : not_a_number());
}

bool applies(const Problem& problem) {
  const Params& p = problem.params;
  return is_upright_and_small(problem) && !is_rounded(p.method) && p.levels == 1 &&
         (p.sampling_ratio == 1 || p.sampling_ratio == 2) && problem.outputs() < kMaxInt - kThreads;
}

void run(const Context& context, const Problem& problem) {
  const Params& p = problem.params;
  const Numbering numbering{cuda::Divider(problem.bins()), cuda::Divider(p.bins_x), cuda::Divider(p.channels),
                            static_cast<int>(problem.outputs())};
  with_float_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    const bool reads_ahead = problem.outputs() > kMostOutputsToReadBoxes;
    cuda::launch(context, p.sampling_ratio == 1 ? gather_samples<T, 1> : gather_samples<T, 2>,
                 cuda::grid_for(problem.outputs(), kThreads), p,
                 prepare_forward<T>(context, problem, reads_ahead, [](Carver&) {}), numbering);
  });
}

}  // namespace

const Kernel<Problem> kGatherSamples = {"gather_samples", applies, run};

}  // namespace millpond::roi
