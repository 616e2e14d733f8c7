// The gradient of any windows, where only a few lie over one element and finding them costs more than reading them.
// The tensors are seen as stacks of slabs, which are planes or images. All slabs have the same windows.
// Owner:      a thread owns one element of the input gradient, or one vector of channels, in each of many slabs.
// Repeatable: it lists the windows over that element once, in row-major order, and follows the list in every slab.
// Cost:       a load for each element and window over it. Neighbouring threads store side by side, whatever the rows.
#include <utility>

#include "pool/cuda/covering.cuh"
#include "pool/cuda/kernels.cuh"
#include "pool/cuda/reducers.cuh"

namespace millpond::pool {
namespace {

constexpr int kMostTerms = 16;

// A window over a thread's element. A maximum's counts if its winner is at `place`.
struct alignas(16) Term {
  int gradient_offset, place_offset, place;
  float share;
};

// A thread's terms lie a block apart.
template <bool kIsMax>
__device__ Term* list_terms(const Layout& layout, const Site& site, int channel, Term* terms) {
  const Covering depths = covering(layout.placement, layout.z, site.z);
  const Covering rows = covering(layout.placement, layout.y, site.y);
  const Covering columns = covering(layout.placement, layout.x, site.x);
  const auto window = [&](const QuickAxis& axis, int output) {
    return has_extent(axis) ? window_at(layout.placement, axis, output) : unit_window();
  };
#pragma unroll 1
  for (int z = depths.begin; z < depths.end; z += depths.step) {
    const Window<int> deep = window(layout.z, z);
#pragma unroll 1
    for (int y = rows.begin; y < rows.end; y += rows.step) {
      const Window<int> down = window(layout.y, y);
#pragma unroll 1
      for (int x = columns.begin; x < columns.end; x += columns.step, terms += kBlockThreads) {
        const Window<int> across = window(layout.x, x);
        Term term = {channel * layout.output.c + layout.output.at(z, y, x)};
        if constexpr (kIsMax) {
          const int row = tap_on(layout.z, deep, site.z) * layout.y.taps + tap_on(layout.y, down, site.y);
          term.place = layout.recorded == kPlaces ? row * layout.x.taps + tap_on(layout.x, across, site.x)
                                                  : (site.z * layout.y.length + site.y) * layout.x.length + site.x;
          term.place_offset = channel * layout.positions.c + layout.positions.at(z, y, x);
        } else {
          term.share = reciprocal(divisor_of<float>(layout.divisor, deep, down, across));
        }
        *terms = term;
      }
    }
  }
  return terms;
}

template <int V>
constexpr int kSlabsAtOnce = V == 1 ? 8 : 16 / V;

// The slabs are the layout's images. A thread takes every `layout.batch`-th.
template <class T, int V, Operation kOperation, class Position>
__global__ void __launch_bounds__(kBlockThreads, 8)
    gather_slabs(const __grid_constant__ Layout layout, const Sites sites, int slab_count, const Buffers<T> buffers,
                 const Position* positions) {
  cuda::await_turn();
  constexpr int N = kSlabsAtOnce<V>;
  constexpr bool kIsMax = kOperation == Operation::kMaxBackward;
  constexpr bool kIsLp = kOperation == Operation::kLpBackward;
  const auto* gradients =
      reinterpret_cast<const std::conditional_t<kIsLp, float, T>*>(buffers.source);  // See gather_powers.cu.
  const int number = blockIdx.x * kBlockThreads + threadIdx.x;
  if (number >= sites.count) return;
  const Site site(layout, sites, number);
  const int channel = site.group * V;
  Term* terms = cuda::dynamic_shared<Term>() + threadIdx.x;
  const Term* terms_end = list_terms<kIsMax>(layout, site, channel, terms);
  const auto own_offset = [&](const Strides& strides) {
    return channel * strides.c + strides.at(site.z, site.y, site.x);
  };
  T* result = buffers.result + own_offset(layout.input);
  const T* input = buffers.extra + own_offset(layout.extra);

  const int step = static_cast<int>(layout.batch);
  for (int first = site.image; first < slab_count; first += N * step) {
    int slabs[N];
    Pack<Pack<T, V>, N> inputs;
#pragma unroll
    for (int n = 0; n < N; ++n) {
      slabs[n] = min(first + n * step, slab_count - 1);
      if constexpr (kIsLp) inputs[n] = cuda::load_pack<V>(cuda::advanced(input, slabs[n] * layout.extra.n));
    }
    Pack<float, V> sums[N] = {};
#pragma unroll 1
    for (const Term* next = terms; next != terms_end; next += kBlockThreads) {
      const Term term = *next;
#pragma unroll
      for (int n = 0; n < N; ++n) {
        const auto gradient = cuda::widen_pack(
            cuda::load_pack<V>(cuda::advanced(gradients, slabs[n] * layout.output.n + term.gradient_offset)));
        if constexpr (kIsMax) {
          const auto winners =
              cuda::load_pack<V>(cuda::advanced(positions, slabs[n] * layout.positions.n + term.place_offset));
#pragma unroll
          for (int v = 0; v < V; ++v) sums[n][v] += static_cast<int>(winners[v]) == term.place ? gradient[v] : 0;
        } else {
          cuda::add_scaled(sums[n], term.share, gradient);
        }
      }
    }
    if constexpr (kIsLp) {
      const auto all_inputs = cuda::widen_pack(bit_cast<Pack<T, N * V>>(inputs));
      const auto slopes = powers_of(all_inputs, as_wide(layout.norm, 0.F) - 1);
#pragma unroll
      for (int at = 0; at < N * V; ++at) sums[at / V][at % V] *= slopes[at];
    }
#pragma unroll
    for (int n = 0; n < N; ++n) {
      if (first + n * step < slab_count)
        cuda::store_pack(cuda::advanced(result, slabs[n] * layout.input.n), cuda::narrow_pack<T>(sums[n]));
    }
  }
}

Long most_windows_over_an_input(const Problem& problem) {
  const Geometry g = geometry_of(problem);
  return most_covering(g.placement, g.z) * most_covering(g.placement, g.y) * most_covering(g.placement, g.x);
}

// Planes make a taller stack than images, if there are more of them.
Layout stacked_layout(const Problem& problem, int lanes) {
  Layout layout = layout_of(problem, lanes, lanes > 1);
  if (layout.channels_inner || layout.channels <= layout.batch) return layout;
  layout.channels = static_cast<int>(std::exchange(layout.batch, layout.channels));
  layout.groups = Divider(layout.channels);
  for (Strides* strides : {&layout.input, &layout.output, &layout.positions, &layout.extra})
    std::swap(strides->n, strides->c);
  return layout;
}

template <class T, int V, Operation kOperation, class Position = Byte>
void launch(const Context& context, const Problem& problem) {
  constexpr int N = kSlabsAtOnce<V>;
  Layout layout = stacked_layout(problem, V);
  const Long slabs = layout.batch;
  const Long turns = slabs * layout.groups.divisor * input_plane(&problem.params) / N;
  layout.batch = ceil_div(slabs, N * clamped<Long>(turns / (2 * cuda::kBusyThreads), 1, 8));
  // Any 16 slabs are a whole number of sectors, so that every store of a warp is aligned.
  if (layout.batch >= 48) layout.batch = ceil_div<Long>(layout.batch, 16) * 16;
  const Sites sites(layout, layout.z.length, layout.y.length, layout.x.length);
  const cuda::Grid grid{ceil_div(sites.count, kBlockThreads), kBlockThreads,
                        most_windows_over_an_input(problem) * kBlockThreads * sizeof(Term)};
  cuda::launch(context, gather_slabs<T, V, kOperation, Position>, grid, layout, sites, static_cast<int>(slabs),
               Buffers<T>(problem), static_cast<const Position*>(problem.positions));
}

bool applies(const Problem& problem) {
  const Params& p = problem.params;
  for (const Five& strides : {p.input, p.output, p.positions, p.extra}) {
    if (offset_of({p.batch - 1, p.channels - 1, 0, 0, 0}, strides) >= kMaxInt - kMaxCoordinate) return false;
  }
  return problem.dtype != DType::kFloat64 && p.placement != kFractional &&
         most_windows_over_an_input(problem) <= kMostTerms;
}

void run(const Context& context, const Problem& problem) {
  with_short_float_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    with_lanes<T>(problem, [&](auto* lanes) {
      using L = std::remove_pointer_t<decltype(lanes)>;
      constexpr int V = L::kAdjacent ? L::kCount : 1;
      if (problem.params.recorded == kIndices) return launch<T, V, Operation::kMaxBackward, Long>(context, problem);
      if (problem.operation == Operation::kMaxBackward) return launch<T, V, Operation::kMaxBackward>(context, problem);
      if (problem.operation == Operation::kLpBackward) return launch<T, V, Operation::kLpBackward>(context, problem);
      launch<T, V, Operation::kAverageBackward>(context, problem);
    });
  });
}

}  // namespace

const Kernel<Problem> kGatherSlabs = {"gather_slabs", applies, run};

}  // namespace millpond::pool
