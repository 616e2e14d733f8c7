// A slab of results that threads make along the channels, on its way to an output that runs along the bins.
#pragma once

#include "runtime/cuda/launch.cuh"
#include "runtime/cuda/pack.cuh"

namespace millpond::roi {

// A group is the V x bins results of a vector of channels, which are contiguous in the output. In shared memory it
// starts as far into a vector as it does there, and an odd pitch spreads the groups over the banks.
template <class Element, int V>
struct Turning {
  static constexpr int kPerStore = lesser(V, cuda::kVectorLength<Element>);
  Element* first;
  int bins;

  __host__ __device__ static int pitch(int bins) { return (bins | 1) * V; }
  __host__ __device__ static int bytes(int groups, int bins) {
    return ceil_div<int>(groups * pitch(bins) * sizeof(Element), cuda::kVectorBytes) * cuda::kVectorBytes +
           cuda::kVectorBytes;
  }
  __device__ static int shift(const Element* output) {
    return reinterpret_cast<std::uintptr_t>(output) / sizeof(Element) % kPerStore;
  }

  __device__ Turning(char* shared, const Element* output, int bins)
      : first(reinterpret_cast<Element*>(shared) + shift(output)), bins(bins) {}

  __device__ void put(int group, int bin, const cuda::Pack<Element, V>& values) const {
    Element* to = first + group * pitch(bins) + bin;
#pragma unroll
    for (int v = 0; v < V; ++v) to[v * bins] = values[v];
  }

  // In vectors, but for each group's ragged ends. Bulk copies would save 2%, but compute-sanitizer then reports the
  // output as unwritten.
  __device__ void copy_out(Element* output, int channels, const cuda::Divider& by_bins) const {
    const int head = (kPerStore - shift(output)) % kPerStore;
    const int groups = ceil_div(channels, V);
    const auto count_of = [&](int group) { return min(V, channels - group * V) * bins; };
    for (int at = threadIdx.x; at < groups * kPerStore; at += blockDim.x) {
      const int group = at / kPerStore;
      const int nth = at % kPerStore;
      const Element* from = first + group * pitch(bins);
      Element* to = output + group * V * bins;
      const int count = count_of(group);
      const Range<int> whole = {min(head, count), count - max(count - head, 0) % kPerStore};
      if (nth < whole.begin) to[nth] = from[nth];
      if (whole.end + nth < count) to[whole.end + nth] = from[whole.end + nth];
    }
    for (int at = threadIdx.x * kPerStore; at < channels * bins; at += blockDim.x * kPerStore) {
      const int group = by_bins.quotient(at / V);
      const int within = at - group * V * bins + head;
      if (within + kPerStore <= count_of(group))
        cuda::store_pack(output + at + head, cuda::load_pack<kPerStore>(first + group * pitch(bins) + within));
    }
  }
};

}  // namespace millpond::roi
