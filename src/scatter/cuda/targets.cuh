// The last step of every tuned reduction: from a group's members to its target, for a few columns of a row.
#pragma once

#include "scatter/cuda/kernels.cuh"

namespace millpond::scatter {

using cuda::Pack;

// A thread's columns, counted from its first: adjacent ones that move as a vector, or up to V that are a step apart.
template <int V, bool kAdjacent = true>
struct Columns {
  int step = 1, count = V;

  __device__ bool has(int v) const { return kAdjacent || v < count; }
  __device__ int at(int v) const { return kAdjacent ? v : min(v, count - 1) * step; }

  template <class Element>
  __device__ Pack<Element, V> load_each(const Element* first, Long stride) const {
    Pack<Element, V> values;
#pragma unroll
    for (int v = 0; v < V; ++v) values[v] = first[at(v) * stride];
    return values;
  }

  template <class Element>
  __device__ Pack<Element, V> load(const Element* first, Long stride = 1) const {
    return kAdjacent ? cuda::load_pack<V>(first) : load_each(first, stride);
  }

  template <class Element>
  __device__ void store(Element* first, const Pack<Element, V>& values, Long stride = 1) const {
    if constexpr (kAdjacent) {
      cuda::store_pack(first, values);
    } else {
#pragma unroll
      for (int v = 0; v < V; ++v) {
        if (has(v)) first[at(v) * stride] = values[v];
      }
    }
  }
};

// A float sum takes its scaled term in one instruction, and so in no more registers than an unscaled one.
template <int kReduce, class W>
__device__ void add_member(const Params& p, Partial<W>& total, W member, unsigned entry) {
  if constexpr (kReduce == kSum) {
    total.value = fma(member, term_scale<W>(p.options), total.value);
  } else {
    const int reduce = reduction_of<kReduce>(p);
    total = combine(reduce, total, partial_of(reduce, member, entry));
  }
}

template <class T>
struct Targets {
  const T* self;
  T* out;
  unsigned* tallies;
  Wide<T>* factors;
  bool self_is_vectors;

  Targets(const Problem& problem, int lanes)
      : self(problem.input<T>(kSelf)),
        out(problem.written<T>()),
        tallies(problem.tallies),
        factors(typed<Wide<T>>(problem.factors)),
        self_is_vectors(problem.params.self.inner == 1 && problem.params.self.row % lanes == 0 &&
                        problem.params.self.outer % lanes == 0 && cuda::is_aligned(self, lanes * sizeof(T))) {}

  // Zeros where the result does not depend on it.
  template <int V, bool kAdjacent = true>
  __device__ Pack<T, V> load_self(const Params& p, Three at, bool has_members,
                                  Columns<V, kAdjacent> columns = {}) const {
    if (has_members ? p.options.include_self == 0 : p.in_place != 0) return {};
    const T* from = self + offset_of(at, p.self);
    return kAdjacent && self_is_vectors ? cuda::load_pack<V>(from) : columns.load_each(from, p.self.inner);
  }

  template <bool kRecords, int V, bool kAdjacent = true>
  __device__ void store(int reduce, const Params& p, Three at, const Pack<T, V>& old,
                        const Partial<Wide<T>> (&members)[V], unsigned count,
                        Columns<V, kAdjacent> columns = {}) const {
    Outcome<Wide<T>> outcomes[V] = {};
    if (count > 0) {
      Pack<Wide<T>, V> values = cuda::widen_pack(old);
#pragma unroll
      for (int v = 0; v < V; ++v) {
        outcomes[v] = conclude(reduce, p.options, members[v], count, values[v]);
        values[v] = outcomes[v].value;
      }
      columns.store(out + offset_of(at, p.out), cuda::narrow_pack<T>(values), p.out.inner);
    } else if (p.in_place == 0) {
      columns.store(out + offset_of(at, p.out), old, p.out.inner);
    }
    if (!kRecords || p.has_record == 0) return;
    if (shares_ties(reduce)) {
      Pack<unsigned, V> ties;
#pragma unroll
      for (int v = 0; v < V; ++v) ties[v] = outcomes[v].tally;
      return columns.store(tallies + record_position(reduce, &p, at), ties);
    }
#pragma unroll
    for (int v = 0; v < V; ++v) {
      if (v == 0 || (!is_additive(reduce) && columns.has(v)))
        write_record(reduce, tallies, factors, &p, {at.outer, at.row, at.inner + columns.at(v)}, outcomes[v]);
    }
  }
};

// Calls `visit(reduce, records)` with integral constants. A maximum that keeps no record need not count its ties.
template <class Visit>
void with_reduction(const Params& p, Visit&& visit) {
  const auto with_records = [&](auto reduce) {
    p.has_record != 0 ? visit(reduce, std::true_type{}) : visit(reduce, std::false_type{});
  };
  if (is_additive(p.options.reduce)) return visit(std::integral_constant<int, kSum>{}, std::true_type{});
  if (p.options.reduce == kMax) return with_records(std::integral_constant<int, kMax>{});
  if (p.options.reduce == kMin) return with_records(std::integral_constant<int, kMin>{});
  visit(std::integral_constant<int, kAnyReduction>{}, std::true_type{});
}

}  // namespace millpond::scatter
