// Gathers rows of any dtype, in the widest words that they are made of.
// Owner:      a thread owns a few words of the result, each of another row.
// Repeatable: nothing is summed.
// Cost:       the result is written once. A table that is picked from many times goes in slices that the L2 cache
//             holds.
#undef NDEBUG
#include <cassert>

#include "core/catalogue.h"
#include "runtime/cuda/launcher.cuh"
#include "runtime/cuda/slices.cuh"
#include "scatter/subscripts.h"

namespace millpond::scatter {
namespace {

constexpr int kThreads = 128;
constexpr int kWordsPerThread = 4;

template <class Word>
struct Job {
  const Word* table;
  Word* out;
  const void* index;
  Long rows, outer_stride, row_stride, index_stride;
  cuda::Divider per_slice, entries, slices;
  int words, count;
  bool is_int32, wraps;
  bool streams;  // The result would only push the table out of the cache.
};

template <class Word>
__global__ void __launch_bounds__(kThreads) select_words(const __grid_constant__ Job<Word> job) {
  cuda::await_turn();
  constexpr int N = kWordsPerThread;
  Long rows[N];
  Long from[N];
  int to[N];
#pragma unroll
  for (int n = 0; n < N; ++n) {
    const int number = (blockIdx.x * N + n) * kThreads + threadIdx.x;
    int outer = min(number, job.count - 1);
    int word = job.per_slice.peel(outer);
    const int entry = job.entries.peel(outer);
    word += job.slices.peel(outer) * job.per_slice.divisor;
    rows[n] = job.is_int32 ? static_cast<const int*>(job.index)[entry * job.index_stride]
                           : static_cast<const Long*>(job.index)[entry * job.index_stride];
    from[n] = outer * job.outer_stride + word;
    to[n] = number < job.count && word < job.words ? (outer * job.entries.divisor + entry) * job.words + word : -1;
  }
  Word words[N];
  bool index_is_in_bounds = true;
#pragma unroll
  for (int n = 0; n < N; ++n) {
    const Long row = rows[n] < 0 && job.wraps ? rows[n] + job.rows : rows[n];
    index_is_in_bounds &= row >= 0 && row < job.rows;
    if (index_is_in_bounds && to[n] >= 0) words[n] = job.table[from[n] + row * job.row_stride];
  }
  assert(index_is_in_bounds);
#pragma unroll
  for (int n = 0; n < N; ++n) {
    if (to[n] >= 0) job.streams ? __stcs(job.out + to[n], words[n]) : void(job.out[to[n]] = words[n]);
  }
}

template <int kBytes>
void launch(const Context& context, const RowGather& gather) {
  using Word = cuda::Word<kBytes>;
  const Long entries = gather.index.shape[0];
  const Long words = gather.shape.inner / kBytes;
  const Long per_slice =
      kBytes == cuda::kVectorBytes ? cuda::vectors_per_slice(context, gather.shape.row, words, entries) : words;
  const Long slices = ceil_div(words, per_slice);
  const Long count = gather.shape.outer * slices * entries * per_slice;
  const Job<Word> job{static_cast<const Word*>(gather.table),
                      static_cast<Word*>(gather.out),
                      gather.index.data,
                      gather.shape.row,
                      gather.strides.outer / kBytes,
                      gather.strides.row / kBytes,
                      gather.index.strides[0],
                      cuda::Divider(per_slice),
                      cuda::Divider(entries),
                      cuda::Divider(slices),
                      static_cast<int>(words),
                      static_cast<int>(count),
                      gather.index.dtype == DType::kInt32,
                      gather.wraps,
                      count * kBytes > cuda::l2_bytes(context)};
  cuda::launch(context, select_words<Word>, cuda::grid_for(ceil_div<Long>(count, kWordsPerThread), kThreads), job);
}

void run(const Context& context, const RowGather& gather) {
  switch (gather.word_bytes()) {
    case 1: return launch<1>(context, gather);
    case 2: return launch<2>(context, gather);
    case 4: return launch<4>(context, gather);
    case 8: return launch<8>(context, gather);
    default: return launch<16>(context, gather);
  }
}

constexpr Kernel<RowGather> kSelectWords = {"select_words", always, run};
constexpr Rule<RowGather> kGathers[] = {last_resort(kSelectWords)};

const Listing kListing = Listing("scatter", "cuda").with("x[index]", kGathers);

}  // namespace

void run_on(OnCuda /*device*/, const Context& context, const RowGather& gather) {
  choose_and_run(kGathers, context, gather);
}

}  // namespace millpond::scatter
