// Float sums of narrow rows into targets that are mostly empty, without a sort.
// Owner:      the first entry to claim a slot, in a hash table, owns its targets. Most have no rival, and just add.
// Repeatable: which entry that is cannot show: rivals and their owner meet in fixed point, on each target's own scale.
// Cost:       follows the entries alone. An entry takes one atomic, and only a rival's members take more.
#include "scatter/cuda/fixed_point.cuh"
#include "scatter/cuda/table.cuh"

namespace millpond::scatter {
namespace {

// A member's cell has its own number. Only an owner's are used.
template <class T>
struct Claims {
  FixedPoint<Wide<T>> format;
  unsigned buckets;
  unsigned* claims;  // 1 + an entry, or 0.
  unsigned* rivals;  // Of each entry.
  unsigned* sizes;   // The largest among the rivals' members.
  Carver::Span columns;
  unsigned* keys;
  unsigned* owners;
  Limb* sums;

  __device__ unsigned owner_of(unsigned entry, unsigned key) const {
    constexpr unsigned kGoldenRatio = 0x9e3779b9;
    for (unsigned bucket = __umulhi(key * kGoldenRatio, buckets);; bucket = bucket + 1 < buckets ? bucket + 1 : 0) {
      const unsigned claim = atomicCAS(claims + bucket, 0, entry + 1);
      if (claim == 0) return entry;
      if (keys[claim - 1] == key) return claim - 1;
    }
  }
};

template <class T>
__device__ void claim_slots(const Params& p, const Members<T>& members, const Claims<T>& table) {
  const int inner = members.row_length();
  const int entries = members.src.rows.divisor;
  cuda::for_each_in_grid(entries, [&](int entry) {
    const unsigned key = table.keys[entry];
    const int owner = table.owners[entry] = key < members.keys.slots ? table.owner_of(entry, key) : kNoTarget;
    if (owner < 0 || owner == entry) return;
    cuda::add_atomically(table.rivals + owner, 1);
    for (int first = 0; first < members.count; first += entries * inner) {
#pragma unroll 4
      for (int column = 0; column < inner; ++column) {
        const int cell = first + owner * inner + column;
        cuda::raise_atomically(table.sizes + cell,
                               table.format.size_of(term_of(p, members.src.at(first + entry * inner + column))));
        cuda::store_pack(table.sums + Long{cell} * table.format.kLimbs, typename FixedPoint<Wide<T>>::Limbs{});
      }
    }
  });
}

template <class T>
__global__ void __launch_bounds__(cuda::kPhasedThreads, sizeof(T) == 8 ? 2 : 3)
    atomic_claims(const __grid_constant__ Params p, const __grid_constant__ Members<T> members,
                  const __grid_constant__ Claims<T> table, const __grid_constant__ Targets<T> targets) {
  using Format = FixedPoint<Wide<T>>;
  const auto size_at = [&](int cell) {
    return max(table.sizes[cell], Format::size_of(term_of(p, members.src.at(cell))));
  };
  const auto encoded = [&](int member, unsigned size) {
    Limb left_over = 0;
    return table.format.encode(term_of(p, members.src.at(member)), size, left_over);
  };
  const auto conclude = [&](Three member, Wide<T> sum, unsigned count) {
    const Three at = {member.outer, table.keys[member.row], member.inner};
    const Partial<Wide<T>> total[1] = {{sum}};
    targets.template store<true>(kSum, p, at, targets.template load_self<1>(p, at, true), total, count);
  };

  cuda::clear_in_grid(table.columns);
  cuda::for_each_in_grid(members.src.rows.divisor, [&](unsigned entry) {
    unsigned key[1];
    members.keys.read({entry}, key);
    table.keys[entry] = key[0];
  });
  cuda::end_phase();
  claim_slots(p, members, table);
  cuda::end_phase();

  cuda::for_each_in_grid(members.count, [&](int member) {
    const Three at = members.src.place_of(member);
    const int owner = table.owners[at.row];
    if (owner == at.row && table.rivals[at.row] == 0) conclude(at, term_of(p, members.src.at(member)), 1);
    if (owner < 0 || owner == at.row) return;
    const int cell = member + (owner - static_cast<int>(at.row)) * members.row_length();
    Format::add_limbs(table.sums, cell, encoded(member, size_at(cell)));
  });
  cuda::end_phase();

  cuda::for_each_in_grid(members.count, [&](int member) {
    const Three at = members.src.place_of(member);
    const unsigned rivals = table.rivals[at.row];
    if (rivals == 0) return;
    const unsigned size = size_at(member);
    auto sum = cuda::load_pack<Format::kLimbs>(table.sums + Long{member} * Format::kLimbs);
    cuda::add_to(sum, encoded(member, size));
    conclude(at, table.format.decode(sum, 0, size), rivals + 1);
  });
}

template <class T>
void launch(const Context& context, const Problem& given) {
  const Params& p = given.params;
  const Long members = p.entries * given.lanes();
  Claims<T> table{FixedPoint<Wide<T>>(p.options.dim_length),
                  static_cast<unsigned>(p.entries * (p.entries > 1 << 20 ? 2 : 4))};
  const auto carve = [&](Carver& carver) {
    table.claims = carver.take<unsigned>(table.buckets);
    table.rivals = carver.take<unsigned>(p.entries);
    table.sizes = carver.take<unsigned>(members);
    table.columns = carver.taken();
    table.keys = carver.take<unsigned>(p.entries);
    table.owners = carver.take<unsigned>(p.entries);
    table.sums = carver.take<Limb>(members * table.format.kLimbs);
  };
  cuda::Launcher launcher(context);
  run_with_stand_ins(launcher, given, carve, [&](const Problem& problem) {
    copy_self_to_out(launcher, problem);
    clear_record(context, problem);
    cuda::launch_phases<atomic_claims<T>>(context, ceil_div<Long>(members, cuda::kPhasedThreads), p,
                                          Members<T>(context, problem), table, Targets<T>(problem, 1));
  });
}

bool applies(const Problem& problem) { return sums_in_fixed_point(problem); }

void run(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) { launch<decltype(element)>(context, problem); });
}

}  // namespace

const Kernel<Problem> kAtomicClaims = {"atomic_claims", applies, run};

}  // namespace millpond::scatter
