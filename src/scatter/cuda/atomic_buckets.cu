// Float sums of narrow rows into many targets, by way of buckets whose targets fit in shared memory.
// Owner:      a block owns a chunk of src, which it deals into the buckets, and then a bucket. See
//             crowds.cuh for one that has many members.
// Repeatable: members are added as integers, as in runtime/cuda/fixed_point.cuh, unless ordered.cuh takes them.
// Cost:       src and the index are read once. The dealt members are written once and read once, or twice if they
//             fit no one scale. Only a crowded bucket's atomics leave shared memory.
#include "runtime/cuda/prefetch.cuh"
#include "scatter/cuda/crowds.cuh"
#include "scatter/cuda/fixed_point.cuh"
#include "scatter/cuda/ordered.cuh"

namespace millpond::scatter {
namespace {

using cuda::kNothing;

constexpr int kThreads = cuda::kPhasedThreads;
// More would leave too little of the L1 cache for the loads in flight. Dealing needs 64 KB, which every GPU allows.
constexpr int kMostSharedBytes = 96 << 10;

// The targets that a thread concludes together.
template <class T>
inline constexpr int kLanes = lesser(cuda::kVectorLength<T>, 4);

// Shared memory has atomics only for words, so each word of a cell lies in a plane of its own. A plane ends in a spare
// line, where idle lanes add, as a branch would cost more.
//
// On one scale, a cell's extra is one more word of its sum, of what the limbs leave over, and its lowest bit says that
// a term other than -0 has arrived. Otherwise it is the cell's size.
template <class T>
struct Cells {
  using Format = FixedPoint<Wide<T>>;
  using Limbs = typename Format::Limbs;
  static constexpr int kExtras = 0, kSums = 1, kCounts = kSums + 2 * Format::kLimbs;
  static constexpr int kLeftOverBits = 31;

  Format format;
  bool has_counts;
  int room;  // A larger bucket is summed a slice at a time.

  Cells(const Params& p, int bytes) : format(p.options.dim_length), has_counts(needs_counts(p)) {
    room = static_cast<int>(bytes / (planes() * sizeof(unsigned) * kLine) - 1) * kLine;
  }

  [[nodiscard]] MP_FN int planes() const { return kCounts + has_counts; }

  __device__ void clear() const {
    __syncthreads();
    for (int at = threadIdx.x; at < planes() * (room + kLine) / 4; at += kThreads)
      cuda::dynamic_shared<uint4>()[at] = {};
    __syncthreads();
  }

  __device__ unsigned or_spare(unsigned cell) const { return cell < room ? cell : room + cuda::lane_number(); }

  __device__ unsigned* word(int plane, unsigned cell) const {
    return cuda::dynamic_shared<unsigned>() + plane * (room + kLine) + cell;
  }

  // Adds the low half of a number to a word. Returns the high half, with the carry.
  __device__ static int add_low_half(unsigned* to, Limb number) {
    const auto low = static_cast<unsigned>(number);
    return static_cast<unsigned>(number >> 32) + (atomicAdd(to, low) > ~low);
  }

  // A warp's lanes call it together. With kMarks it sets the extra's lowest bit, unless the term `is_negative_zero`.
  template <bool kMarks>
  __device__ void add(unsigned cell, Limbs limbs, int row_length, bool is_negative_zero = false) const {
    int count = 1;
    if (crowds_its_cells(cell, row_length)) {
      const unsigned peers = add_up_peers(cell, limbs);
      cell = or_spare(cell), count = __popc(peers);
      is_negative_zero = (peers & ~__ballot_sync(cuda::kAllLanes, is_negative_zero)) == 0;
    }
    if (kMarks) atomicOr(word(kExtras, cell), !is_negative_zero);
#pragma unroll
    for (int n = 0; n < Format::kLimbs; ++n)
      atomicAdd(word(kSums + 2 * n + 1, cell), add_low_half(word(kSums + 2 * n, cell), limbs[n]));
    if (has_counts) atomicAdd(word(kCounts, cell), count);
  }

  __device__ void add_on_one_scale(unsigned cell, Wide<T> scaled, int row_length) const {
    Limb left_over = 0;
    Limbs limbs = format.split(scaled, left_over);
    if (left_over != 0)
      limbs[Format::kLimbs - 1] += add_low_half(word(kExtras, cell), Long(left_over) >> (format.term_bits - 32));
    add<true>(cell, limbs, row_length, scaled == 0 && signbit(scaled));
  }

  __device__ Wide<T> join_on_one_scale(Limbs limbs, unsigned extra) const {
    const int left_over = extra & ~1u;
    limbs[Format::kLimbs - 1] += left_over < 0;
    return extra == 0 ? -Wide<T>{0} : format.join(limbs, Limb(left_over) << (format.term_bits - 32));
  }

  // Leaves the words clear for the next slice.
  template <int V>
  __device__ Pack<unsigned, V> take(int plane, unsigned cell) const {
    const auto words = cuda::load_pack<V>(word(plane, cell));
    cuda::store_pack(word(plane, cell), Pack<unsigned, V>{});
    return words;
  }

  // Moves sums that are on one scale to a crowd's table, where each word has room above it for its carries. An extra's
  // mark goes above those.
  static constexpr int kMarkShift = 48;

  __device__ void spill(Limb* table) const {
    for (int plane = 0; plane < planes(); ++plane) {
      for (int cell = threadIdx.x; cell < room; cell += kThreads) {
        const Limb held = take<1>(plane, cell)[0];
        const Limb mark = plane == kExtras ? held & 1 : 0;
        if (held != 0) cuda::add_atomically(table + plane * room + cell, held - mark + (mark << kMarkShift));
      }
    }
    __syncthreads();
  }

  __device__ void restore(const Limb* table) const {
    for (int cell = threadIdx.x; cell < room; cell += kThreads) {
      const auto total = [&](int plane) { return table[plane * room + cell]; };
      const Limb extra = total(kExtras);
      *word(kExtras, cell) = static_cast<unsigned>(extra) | (extra >> kMarkShift != 0);
#pragma unroll
      for (int n = 0; n < Format::kLimbs; ++n) {
        const Limb carry = n == Format::kLimbs - 1 ? extra % (Limb{1} << kMarkShift) >> 32 : 0;
        const Limb limb = total(kSums + 2 * n) + (total(kSums + 2 * n + 1) << 32) + carry;
        *word(kSums + 2 * n, cell) = limb, *word(kSums + 2 * n + 1, cell) = limb >> 32;
      }
      if (has_counts) *word(kCounts, cell) = total(kCounts);
    }
    __syncthreads();
  }
};

// What V neighbouring cells held. Unless they are counted, a count is 1 if the sum can change its target.
template <class T, int V>
struct Totals {
  Partial<Wide<T>> sums[V];
  Pack<unsigned, V> counts;

  __device__ Totals(const Cells<T>& cells, unsigned first, unsigned common) {
    const auto extras = cells.template take<V>(cells.kExtras, first);
    typename Cells<T>::Limbs limbs[V];
#pragma unroll
    for (int n = 0; n < cells.format.kLimbs; ++n) {
      const auto low = cells.template take<V>(cells.kSums + 2 * n, first);
      const auto high = cells.template take<V>(cells.kSums + 2 * n + 1, first);
#pragma unroll
      for (int v = 0; v < V; ++v) limbs[v][n] = Limb{high[v]} << 32 | low[v];
    }
    if (common != kNothing) {
      const cuda::Shift<Wide<T>> unscale(-cells.format.shift_for(common));
#pragma unroll
      for (int v = 0; v < V; ++v) sums[v] = {unscale(cells.join_on_one_scale(limbs[v], extras[v]))};
    } else {
#pragma unroll
      for (int v = 0; v < V; ++v) sums[v] = {cells.format.decode(limbs[v], 0, extras[v])};
    }
#pragma unroll
    for (int v = 0; v < V; ++v) counts[v] = extras[v] != 0;
    if (cells.has_counts) counts = cells.template take<V>(cells.kCounts, first);
  }
};

template <class T>
struct Summing {
  Cells<T> cells;
  Buckets<T> buckets;
  int targets;
  int flat_targets;  // Those in whole vectors, if the output is a flat array and no record is kept. Otherwise 0.
  OrderedIndex ordered;
  Crowds crowds;
  unsigned* sizes_by_block;
};

// The cells of a bucket from `first_cell` on that are in shared memory.
struct Slice {
  int bucket, first_cell;
};

// Calls `visit(term, cell)` for the part's members. Those of other slices get a spare cell.
template <class T, class Visit>
__device__ void collect_terms(const Params& p, const Summing<T>& s, Slice slice, Part part, Visit visit) {
  s.buckets.collect(slice.bucket, part, [&](T value, unsigned cell) {
    visit(term_of(p, value), s.cells.or_spare(cell - slice.first_cell));
  });
}

template <class T>
__device__ void add_on_one_scale(const Params& p, const Members<T>& members, const Summing<T>& s, Slice slice,
                                 Part part, unsigned common) {
  const cuda::Shift<Wide<T>> scale(s.cells.format.shift_for(common));
  collect_terms(p, s, slice, part, [&](Wide<T> term, unsigned cell) {
    s.cells.add_on_one_scale(cell, scale(term), members.row_length());
  });
}

template <class T>
__device__ void add_on_own_scales(const Params& p, const Members<T>& members, const Summing<T>& s, Slice slice) {
  const Cells<T>& cells = s.cells;
  collect_terms(p, s, slice, {}, [&](Wide<T> term, unsigned cell) {
    atomicMax(cells.word(cells.kExtras, cell), cells.format.size_of(term));
  });
  collect_terms(p, s, slice, {}, [&](Wide<T> term, unsigned cell) {
    Limb left_over = 0;
    cells.template add<false>(cell, cells.format.encode(term, *cells.word(cells.kExtras, cell), left_over),
                              members.row_length());
  });
}

template <class T, int V>
__device__ void conclude_vector(const Params& p, const Members<T>& members, T* out, int target,
                                const Totals<T, V>& totals) {
  Pack<T, V> values;
  members.self.read(target, 1, target + V, values.lane);
#pragma unroll
  for (int v = 0; v < V; ++v) {
    const T value = narrow<T>(conclude(kSum, p.options, totals.sums[v], totals.counts[v], widen(values[v])).value);
    if (totals.counts[v] > 0) values[v] = value;
    if (totals.counts[v] > 0 && p.in_place != 0) out[target + v] = value;
  }
  if (p.in_place == 0) cuda::store_pack(cuda::advanced(out, target), values);
}

template <class T>
__device__ void conclude_slice(const Params& p, const Members<T>& members, const Summing<T>& s,
                               const Targets<T>& targets, Slice slice, unsigned common) {
  constexpr int V = kLanes<T>;
  const int count = min(s.cells.room, s.buckets.cells - slice.first_cell);
  const auto target_of = [&](int cell) { return s.buckets.target_of(slice.bucket, slice.first_cell + cell); };
  for (int cell = threadIdx.x * V; cell < count && target_of(cell) < s.flat_targets; cell += kThreads * V)
    conclude_vector(p, members, targets.out, target_of(cell), Totals<T, V>(s.cells, cell, common));
  for (int cell = threadIdx.x; cell < count && target_of(count - 1) >= s.flat_targets; cell += kThreads) {
    if (target_of(cell) < s.flat_targets || target_of(cell) >= s.targets) continue;
    const Totals<T, 1> totals(s.cells, cell, common);
    conclude_target(kSum, p, members, targets, target_of(cell), totals.sums[0], totals.counts[0]);
  }
  __syncthreads();
}

template <class T>
__device__ void prefetch_self(const Members<T>& members, const Summing<T>& s, Slice slice) {
  const int cell = slice.first_cell + threadIdx.x * kLine;
  const int target = s.buckets.target_of(slice.bucket, cell);
  if (members.self.is_dense && cell < min(slice.first_cell + s.cells.room, s.buckets.cells) && target < s.targets)
    cuda::prefetch(members.self.data + target, lesser(kLine, s.targets - target));
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    atomic_buckets(const __grid_constant__ Params p, const __grid_constant__ Members<T> members,
                   const __grid_constant__ Summing<T> s, const __grid_constant__ Targets<T> targets) {
  cuda::await_turn();
  // With fewer entries, the shortcut's steps for each target cost more than dealing.
  if (p.entries >= p.slots && s.ordered.template reduce<kSum>(p, members, targets)) return;
  if (blockIdx.x == gridDim.x - 1) s.crowds.find(members, s.buckets);
  cuda::Sizes sizes;
  for (int chunk = blockIdx.x; chunk < s.buckets.chunks; chunk += gridDim.x)
    s.buckets.deal(members, chunk, [&](T value) { sizes.add(s.cells.format.size_of(term_of(p, value))); });
  sizes.join_grid(cuda::dynamic_shared<unsigned>(), s.sizes_by_block);
  s.cells.clear();
  const unsigned common = s.cells.format.common_size(sizes, s.cells.kLeftOverBits);
  const bool shares_crowds = common != kNothing && s.buckets.cells <= s.cells.room && s.crowds.count() > 0;
  if (shares_crowds) {
    s.crowds.share_out([&](int bucket, Part part, Limb* table) {
      add_on_one_scale(p, members, s, {bucket, 0}, part, common);
      s.cells.spill(table);
    });
  }
  for (int bucket = blockIdx.x; bucket < s.buckets.count; bucket += gridDim.x) {
    for (Slice slice = {bucket, 0}; slice.first_cell < s.buckets.cells; slice.first_cell += s.cells.room) {
      prefetch_self(members, s, slice);
      if (const Limb* table = shares_crowds ? s.crowds.table_of(bucket) : nullptr; table != nullptr) {
        s.cells.restore(table);
      } else if (common != kNothing) {
        add_on_one_scale(p, members, s, slice, {}, common);
      } else {
        add_on_own_scales(p, members, s, slice);
      }
      conclude_slice(p, members, s, targets, slice, common);
    }
  }
}

template <class T>
int count_flat_targets(const Problem& problem) {
  const Params& p = problem.params;
  const T* out = problem.written<T>();
  const bool is_flat = Numbered<T>(out, p, p.slots, p.out).is_dense && cuda::is_aligned(out, kLanes<T> * sizeof(T));
  return is_flat && p.has_record == 0 ? static_cast<int>(target_count(&p) / kLanes<T> * kLanes<T>) : 0;
}

template <class T>
void launch(const Context& context, const Problem& given) {
  const Params& p = given.params;
  const Cells<T> cells(p, kMostSharedBytes);
  Summing<T> s{cells, {p.entries * given.lanes(), target_count(&p), cells.room}, static_cast<int>(target_count(&p))};
  const auto carve = [&](Carver& carver) {
    s.buckets.carve(carver);
    s.ordered = OrderedIndex(p, s.buckets.dealt, carver);
    s.crowds = Crowds(p.entries * given.lanes(), s.buckets.count, cells.planes() * cells.room, carver);
    s.sizes_by_block = carver.take<unsigned>(cuda::kMostPhasedBlocks);
  };
  cuda::Launcher launcher(context);
  run_with_stand_ins(launcher, given, carve, [&](const Problem& problem) {
    s.flat_targets = count_flat_targets<T>(problem);
    const int bytes = cuda::dynamic_shared_bytes(context, kMostSharedBytes);
    s.cells = Cells<T>(p, bytes);
    // The last block, which looks for crowds, has nothing to deal if the GPU has room for it.
    cuda::launch_phases<atomic_buckets<T>>(context, {greater(s.buckets.chunks + 1, s.buckets.count), bytes}, p,
                                           Members<T>(context, problem), s, Targets<T>(problem, 1));
  });
}

bool applies(const Problem& problem) {
  return sums_in_fixed_point(problem) &&
         target_count(&problem.params) <= Long{Buckets<float>::kMostCount} * Buckets<float>::kMostCells;
}

void run(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) { launch<decltype(element)>(context, problem); });
}

}  // namespace

const Kernel<Problem> kAtomicBuckets = {"atomic_buckets", applies, run};

}  // namespace millpond::scatter
