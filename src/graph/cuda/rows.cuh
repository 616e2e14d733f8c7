// The rows of nodes as whole, aligned vectors. A row is read once for each of its edges, so if it is not made of such
// vectors, a copy with each head padded to them is soon repaid. Weights and results are never copied.
#pragma once

#include "graph/cuda/kernels.cuh"
#include "graph/launches.h"
#include "runtime/cuda/launcher.cuh"
#include "runtime/cuda/pack.cuh"

namespace millpond::graph {

using cuda::Pack;

template <class T>
using Vector = Pack<T, cuda::kVectorLength<T>>;
template <class T>
using WideVector = Pack<Wide<T>, cuda::kVectorLength<T>>;
template <class T>
using VectorInputs = Inputs<const T*, const unsigned*>;

template <class T, int V>
__device__ Pack<Wide<T>, V> wide_product(const Pack<T, V>& a, const Pack<T, V>& b) {
  auto product = cuda::widen_pack(a);
  const auto factor = cuda::widen_pack(b);
#pragma unroll
  for (int v = 0; v < V; ++v) product[v] *= factor[v];
  return product;
}

inline Long vectors_per_head(const Problem& problem) {
  return ceil_div<Long>(problem.params.depth * size_of(problem.dtype), cuda::kVectorBytes);
}

// One vector of every row.
template <class T>
struct Lanes {
  static constexpr int V = cuda::kVectorLength<T>;
  int vector, vectors;  // Its number in a padded row, and their count.
  Column column;        // Of its first lane.
  int count;            // Of the lanes that are not padding.

  __device__ Lanes(const Params& p, int head, int within_head, int per_head)
      : vector(head * per_head + within_head),
        vectors(static_cast<int>(p.heads) * per_head),
        column{head, within_head * V},
        count(min(V, static_cast<int>(p.depth) - within_head * V)) {}

  __device__ Vector<T> load_row(const T* padded, unsigned node) const {
    return cuda::load_pack<V>(padded + vector * V + static_cast<size_t>(node) * static_cast<unsigned>(vectors * V));
  }

  // From a tensor that is not padded.
  template <class Element>
  __device__ Pack<Element, V> load(const Element* first, Long stride = 1) const {
    if (count == V && stride == 1 && cuda::is_aligned(first, cuda::kVectorBytes)) return cuda::load_pack<V>(first);
    Pack<Element, V> values{};
#pragma unroll
    for (int v = 0; v < V; ++v) {
      if (v < count) values[v] = first[v * stride];
    }
    return values;
  }

  template <class Element>
  __device__ void store(Element* first, const Pack<Element, V>& values, Long stride = 1) const {
    if (count == V && stride == 1 && cuda::is_aligned(first, cuda::kVectorBytes))
      return cuda::store_pack(first, values);
    store_each(first, values, stride);
  }

  template <class Element>
  __device__ void store_each(Element* first, const Pack<Element, V>& values, Long stride = 1) const {
#pragma unroll
    for (int v = 0; v < V; ++v) {
      if (v < count) first[v * stride] = values[v];
    }
  }

  // Ones if there are none.
  __device__ Vector<T> load_weights(const Params& p, bool exist, const T* weights, EdgeStrides strides,
                                    unsigned edge) const {
    const T* first = weights + weight_offset(&p, strides, edge, column);
    if (exist && p.weighs_columns != 0) return load(first, strides.weight);
    const T weight = exist ? *first : narrow<T>(1);
    Vector<T> all;
#pragma unroll
    for (int v = 0; v < V; ++v) all[v] = weight;
    return all;
  }
};

// As message_of.
template <class T, int V>
__device__ WideVector<T> messages_of(const Pack<T, V>& values, const Pack<T, V>& weights) {
  return cuda::widen_pack(cuda::narrow_pack<T>(wide_product(values, weights)));
}

// The portable share_if_tied, for one vector.
template <class T>
struct TiedEdge {
  Vector<T> extremes, values, weights;
  Pack<unsigned, cuda::kVectorLength<T>> ties;

  __device__ void fetch(const Params& p, const VectorInputs<T>& in, const Lanes<T>& lanes, Edge edge) {
    extremes = lanes.load_row(in.saved_out, edge.target);
    values = lanes.load_row(in.saved_x, edge.source);
    weights = lanes.load_weights(p, p.has_saved_weight, in.saved_weight, p.saved_weight, edge.number);
    ties = lanes.load(in.saved_ties + node_offset(&p, edge.target, lanes.column));
  }

  __device__ WideVector<T> shares_of(const Params& p, WideVector<T> products) const {
    const auto messages = messages_of(values, weights);
    const auto wide_extremes = cuda::widen_pack(extremes);
#pragma unroll
    for (int v = 0; v < cuda::kVectorLength<T>; ++v)
      products[v] = extreme_share(p.reduce, products[v], messages[v], wide_extremes[v], ties[v]);
    return products;
  }
};

template <class T>
__global__ void pad_heads(const T* from, T* to, Long count, int depth, int per_head) {
  cuda::await_turn();
  constexpr int V = cuda::kVectorLength<T>;
  const Long id = cuda::global_thread();
  if (id >= count) return;
  const Long head = id / per_head;
  const int first = static_cast<int>(id - head * per_head) * V;
  Vector<T> values{};
#pragma unroll
  for (int v = 0; v < V; ++v) {
    if (first + v < depth) values[v] = from[head * depth + first + v];
  }
  cuda::store_pack(to + id * V, values);
}

// As run_staged, but `body` is given the inputs too, with every tensor of nodes padded.
template <class T, class Carve, class Body>
void run_with_padded_rows(const Context& context, const Problem& given, Carve&& carve, Body&& body) {
  constexpr int V = cuda::kVectorLength<T>;
  const Params& p = given.params;
  const Long per_head = vectors_per_head(given);
  const Long sources = p.owns_sources != 0 ? p.slots : given.neighbours;
  const Long targets = p.owns_sources != 0 ? given.neighbours : p.slots;
  const std::array<Long, kRoles> nodes = {sources, 0, targets, sources, 0, targets};
  const auto vectors_in = [&](int role) {
    const bool is_read = given.data[role] != nullptr && role != given.to;
    const bool is_ready = p.depth % V == 0 && cuda::is_aligned(given.data[role], cuda::kVectorBytes);
    return is_read && !is_ready ? nodes[role] * p.heads * per_head : 0;
  };
  std::array<T*, kRoles> copies{};
  const auto carve_all = [&](Carver& carver) {
    carve(carver);
    for (int role = 0; role < kRoles; ++role) copies[role] = carver.take<T>(vectors_in(role) * V);
  };
  cuda::Launcher launcher(context);
  run_with_stand_ins(launcher, given, carve_all, [&](Problem problem) {
    for (int role = 0; role < kRoles; ++role) {
      if (copies[role] == nullptr) continue;
      cuda::launch(context, pad_heads<T>, cuda::grid_for(vectors_in(role), 256), typed<T>(problem.data[role]),
                   copies[role], vectors_in(role), p.depth, per_head);
      problem.data[role] = copies[role];
    }
    body(problem.inputs<T>(), problem.result<T>());
  });
}

}  // namespace millpond::graph
