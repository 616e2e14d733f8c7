// The gradient of src, and so also the gather, with vectors along the rows.
// Owner:      a task owns a block of entries.
// Repeatable: nothing is summed.
// Cost:       entries go in their own order, so the large tensors stream and only the output's rows are sought.
#include "scatter/cpu/simd/keys.h"
#include "scatter/cpu/simd/partials.h"
#include "scatter/portable/backward.h"

namespace millpond::scatter::tuned {
namespace {

using namespace simd;

struct Entries {
  Long outer, first, count;
  const unsigned* keys;
  const unsigned* order;  // From a plan; or null.

  MP_FN Three operator[](Long at) const { return {outer, order != nullptr ? Long{order[at]} : first + at, 0}; }
};

// `write(entry's position in src, target)` serves N lanes.
template <int N, class T, class Write>
MP_FN void for_each_vector(const Problem& problem, const Params& p, Entries entries, Write write) {
  constexpr int kRowsAhead = 8;
  const T* result = problem.written<T>();
  if (N == 1 && p.inner == 1) {
    return while_fetching_keys(problem, entries.first, entries.count, [&](Long done, Long piece) MP_INLINED {
      prefetch_after<kKeyPiece>(result + offset_of(entries[done], p.result));
      for (Long at = done; at < done + piece; ++at) write(entries[at], {entries.outer, entries.keys[at], 0});
    });
  }
  const T* gradients = problem.input<T>(kGradOut) + entries.outer * p.grad_out.outer;
  for (Long at = 0; at < entries.count; ++at) {
    const T* ahead = gradients + entries.keys[lesser(at + kRowsAhead, entries.count - 1)] * p.grad_out.row;
    const T* written = result + offset_of(entries[at], p.result);
    for (Long next = 0; next < p.inner; next += N) {
      const Long lane = lesser(next, p.inner - N);
      if (N > 1) __builtin_prefetch(ahead + lane), prefetch_after<N>(written + lane);
      write({entries.outer, entries[at].row, lane}, {entries.outer, entries.keys[at], lane});
    }
  }
}

template <class T, int N>
void spread(const Problem& problem, Entries entries) {
  using W = Wide<T>;
  using V = Vec<W, N>;
  const Params p = problem.params;
  const int reduce = p.options.reduce;
  const T* grad_out = problem.input<T>(kGradOut);
  const T* src = problem.input<T>(kSrc);
  const T* out = problem.input<T>(kOut);
  const unsigned* tallies = problem.tallies;
  T* result = problem.written<T>();
  const auto read = [](const T* tensor, Three at, Three strides)
                        MP_INLINED { return load<N>(tensor + offset_of(at, strides), strides.inner); };
  const W alpha = as_wide(p.options.alpha, W{});

  if (reduce == kSum && alpha == 1 && (N == 1 || p.grad_out.inner == 1)) {
    return for_each_vector<N, T>(problem, p, entries, [&](Three at, Three target) MP_INLINED {
      __builtin_memcpy(result + offset_of(at, p.result), grad_out + offset_of(target, p.grad_out), N * sizeof(T));
    });
  }
  if constexpr (Scalar<T>::kIsFloat) {
    if (is_additive(reduce)) {
      return for_each_vector<N, T>(problem, p, entries, [&](Three at, Three target) MP_INLINED {
        const V gradient = read(grad_out, target, p.grad_out);
        const Long members = reduce == kMean ? Long{tallies[target.row]} + p.options.include_self : 1;
        store<N>(result + offset_of(at, p.result),
                 reduce == kMean ? gradient / static_cast<W>(greater<Long>(members, 1)) : gradient * alpha);
      });
    }
    if (reduce == kLogSumExp) {
      const W* factors = static_cast<const W*>(problem.factors);
      return for_each_vector<N, T>(problem, p, entries, [&](Three at, Three target) MP_INLINED {
        const W* factor = factors + record_position(kLogSumExp, &p, target);
        const V term = each_exp_below<N, W>(read(src, at, p.src), load<N>(factor + target_count(&p)));
        store<N>(result + offset_of(at, p.result), read(grad_out, target, p.grad_out) * (term / load<N>(factor)));
      });
    }
    if (shares_ties(reduce)) {
      return for_each_vector<N, T>(problem, p, entries, [&](Three at, Three target) MP_INLINED {
        if (N > 1) prefetch_after<N>(src + offset_of(at, p.src));
        const V best = read(out, target, p.out);
        const auto ties =
            bit_cast<Vec<int, N>>(load_bits<Vec<unsigned, N>>(tallies + record_position(kMax, &p, target)) >> 1);
        const auto share = bit_cast<Vec<Rank<W>, N>>(read(grad_out, target, p.grad_out) / convert<W, N>(ties));
        const auto wins = read(src, at, p.src) == best ? share * 0 - 1 : share * 0;
        store<N>(result + offset_of(at, p.result),
                 best == best ? bit_cast<V>(share & wins) : best);  // NOLINT(misc-redundant-expression)
      });
    }
  }
  for_each_vector<1, T>(problem, p, entries, [&](Three at, Three target) MP_INLINED {
    const int reduce = Scalar<T>::kIsFloat ? p.options.reduce : kSum;
    const auto* factors = static_cast<const W*>(problem.factors);
    const auto sources = sources_of<T>(reduce, grad_out, src, out, tallies, factors, &p, at, target.row);
    result[offset_of(at, p.result)] = src_gradient<T>(reduce, &p, sources, at.row);
  });
}

}  // namespace

template <cpu::Isa>
void SelectRowsJob::run(Range<Long> tasks, char* /*scratch*/) const {
  const Params& p = problem->params;
  const Long blocks = ceil_div(p.entries, block);
  unsigned keys[kKeyBlock];
  for (Long task = tasks.begin; task < tasks.end; ++task) {
    const Long first = task % blocks * block;
    Entries entries = {task / blocks, first, lesser(block, p.entries - first), keys, nullptr};
    if (p.has_plan != 0) {
      entries.keys = problem->plan + first;
      entries.order = entries.keys + p.entries;
    } else if (!read_keys(*problem, faults, {first, first + entries.count}, keys)) {
      continue;
    }
    with_float_or_int64(problem->dtype, [&](auto element) {
      using T = decltype(element);
      has_vectors ? spread<T, kLanes<Wide<T>>>(*problem, entries) : spread<T, 1>(*problem, entries);
    });
  }
}
template void SelectRowsJob::run<kIsa>(Range<Long>, char*) const;

}  // namespace millpond::scatter::tuned
