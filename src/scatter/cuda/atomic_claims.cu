// Float sums into targets that mostly get one term or none, without a sort.
// Owner:      the first entry to claim a slot, in a hash table, owns its targets. Its rivals join its list.
// Repeatable: neither that entry nor the list's order can show. Two terms commute, and more are added in fixed point,
//             on each target's own scale.
// Cost:       follows the entries alone, each of which takes an atomic or two. Members take none, unless their slot
//             has more rivals than a list holds. Such a crowd meets by atomics, in two more phases.
#include "scatter/cuda/fixed_point.cuh"
#include "scatter/cuda/table.cuh"

namespace millpond::scatter {
namespace {

constexpr int kListed = 7;

template <class T>
struct Claims {
  FixedPoint<Wide<T>> format;
  int entries;
  unsigned buckets;
  cuda::Divider lanes;
  unsigned* claims;  // 1 + an entry, or 0.
  int* rivals;       // How many an owner has. For a rival, ~owner.
  int* crowd_count;
  unsigned* sizes;  // [crowds, lanes], as the sums are.
  Limb* sums;
  Carver::Span columns;
  unsigned* keys;  // kNoTarget once an entry is known not to be an owner.
  int* lists;      // [kListed + 1, entries]: an owner's rivals, and then the number of its crowd.
  int* crowd_owners;

  __device__ int& listed(int owner, int place) const { return lists[Long{place} * entries + owner]; }

  __device__ int owner_of(int entry, unsigned key, unsigned slots) const {
    constexpr unsigned kGoldenRatio = 0x9e3779b9;
    const bool is_direct = buckets == slots;
    for (unsigned bucket = is_direct ? key : __umulhi(key * kGoldenRatio, buckets);;
         bucket = bucket + 1 < buckets ? bucket + 1 : 0) {
      const unsigned claim = atomicCAS(claims + bucket, 0, entry + 1);
      if (claim == 0) return entry;
      if (is_direct || keys[claim - 1] == key) return claim - 1;
    }
  }

  __device__ void claim(int entry, unsigned slots) const {
    const unsigned key = keys[entry];
    const int owner = key < slots ? owner_of(entry, key, slots) : entry;
    if (key >= slots || owner != entry) keys[entry] = kNoTarget;
    if (owner == entry) return;
    rivals[entry] = ~owner;
    const int place = atomicAdd(rivals + owner, 1);
    if (place < kListed) listed(owner, place) = entry;
    if (place == kListed) crowd_owners[listed(owner, kListed) = atomicAdd(crowd_count, 1)] = owner;
  }
};

// Calls `visit(v, term)` for V columns of an owner and of the rivals on its list.
template <int V, class T, class Visit>
__device__ void for_each_listed_term(const Params& p, const Members<T>& members, const Claims<T>& table, Three own,
                                     int rivals, Visit visit) {
  constexpr int kInFlight = 4;
  for (int first = -1; first < rivals; first += kInFlight) {
    Pack<T, V> rows[kInFlight];
#pragma unroll
    for (int r = 0; r < kInFlight; ++r) {
      const Long entry = first + r < 0 ? own.row : table.listed(own.row, min(first + r, rivals - 1));
      rows[r] = cuda::load_pack<V>(members.src.address_of({own.outer, entry, own.inner}));
    }
#pragma unroll
    for (int r = 0; r < kInFlight; ++r) {
      if (first + r >= rivals) break;
#pragma unroll
      for (int v = 0; v < V; ++v) visit(v, term_of(p, rows[r][v]));
    }
  }
}

template <int V, class T>
__device__ void conclude_list(const Params& p, const Members<T>& members, const Claims<T>& table,
                              const Targets<T>& targets, Three own) {
  using Format = FixedPoint<Wide<T>>;
  const int rivals = table.rivals[own.row];
  const Three at = {own.outer, table.keys[own.row], own.inner};
  const Pack<T, V> old = targets.template load_self<V>(p, at, true);
  unsigned sizes[V] = {};
  for_each_listed_term<V>(p, members, table, own, rivals,
                          [&](int v, Wide<T> term) { sizes[v] = max(sizes[v], Format::size_of(term)); });
  typename Format::Limbs sums[V] = {};
  for_each_listed_term<V>(p, members, table, own, rivals, [&](int v, Wide<T> term) {
    Limb left_over = 0;
    cuda::add_to(sums[v], table.format.encode(term, sizes[v], left_over));
  });
  Partial<Wide<T>> total[V];
#pragma unroll
  for (int v = 0; v < V; ++v) total[v] = {table.format.decode(sums[v], 0, sizes[v])};
  targets.template store<true>(kSum, p, at, old, total, rivals + 1);
}

template <class T, int V>
inline constexpr int kVectorsPerThread = lesser(cuda::kVectorLength<T> / V, 4);

// Concludes those of a thread's vectors whose owners have one rival or none, with each step's loads in flight together.
// Returns a bit for each of the others whose rivals are all on its list.
template <class T, int V, class Exists, class PlaceAt>
__device__ unsigned conclude_pairs(const Params& p, const Members<T>& members, const Claims<T>& table,
                                   const Targets<T>& targets, Exists exists, PlaceAt place_at) {
  constexpr int N = kVectorsPerThread<T, V>;
  unsigned keys[N];
  int terms[N], rivals[N];
  Pack<T, V> own[N], old[N], theirs[N];
#pragma unroll
  for (int n = 0; n < N; ++n) {
    const Three at = place_at(n);
    keys[n] = table.keys[at.row], terms[n] = table.rivals[at.row] + 1;
    own[n] = cuda::load_pack<V>(members.src.address_of(at));
  }
  unsigned others = 0;
#pragma unroll
  for (int n = 0; n < N; ++n) {
    const Three at = place_at(n);
    if (keys[n] == kNoTarget || !exists(n) || terms[n] > kListed + 1) terms[n] = 0;
    if (terms[n] > 2) others |= 1 << n, terms[n] = 0;
    old[n] = terms[n] > 0 ? targets.template load_self<V>(p, {at.outer, keys[n], at.inner}, true) : Pack<T, V>{};
    rivals[n] = terms[n] == 2 ? table.listed(at.row, 0) : at.row;
  }
#pragma unroll
  for (int n = 0; n < N; ++n) {
    const Three at = place_at(n);
    theirs[n] = cuda::load_pack<V>(members.src.address_of({at.outer, rivals[n], at.inner}));
  }
#pragma unroll
  for (int n = 0; n < N; ++n) {
    if (terms[n] == 0) continue;
    const Three at = place_at(n);
    Partial<Wide<T>> total[V];
#pragma unroll
    for (int v = 0; v < V; ++v) {
      total[v] = {term_of(p, own[n][v]) + (terms[n] == 2 ? term_of(p, theirs[n][v]) : -Wide<T>{0})};
      // In float64 a sum of two NaNs has the bits of one of them.
      if (sizeof(T) == 8 && isnan(total[v].value)) total[v].value = not_a_number();
    }
    targets.template store<true>(kSum, p, {at.outer, keys[n], at.inner}, old[n], total, terms[n]);
  }
  return others;
}

template <class T, int V>
__device__ void conclude_lists(const Params& p, const Members<T>& members, const Claims<T>& table,
                               const Targets<T>& targets) {
  const int step = gridDim.x * cuda::kPhasedThreads * V;
  for (int first = cuda::global_thread() * V; first < members.count; first += kVectorsPerThread<T, V> * step) {
    const auto place_at = [&](int n) { return members.src.place_of(min(first + n * step, members.count - V)); };
    const auto exists = [&](int n) { return first + n * step < members.count; };
    for (unsigned left = conclude_pairs<T, V>(p, members, table, targets, exists, place_at); left != 0;
         left &= left - 1)
      conclude_list<V>(p, members, table, targets, place_at(trailing_zeros(left)));
  }
}

// A whole phase: calls `visit(cell, term)` for each member of a crowd.
template <class T, class Visit>
__device__ void meet_crowds(const Params& p, const Members<T>& members, const Claims<T>& table, Visit visit) {
  constexpr int N = kMembersPerThread;
  const int step = gridDim.x * cuda::kPhasedThreads;
  for (int first = cuda::global_thread(); first < members.count; first += N * step) {
    const auto place_at = [&](int n) { return members.src.place_of(min(first + n * step, members.count - 1)); };
    int owners[N], crowds[N];
    T values[N];
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const int rivals = table.rivals[place_at(n).row];
      owners[n] = rivals < 0 ? ~rivals : place_at(n).row;
    }
#pragma unroll
    for (int n = 0; n < N; ++n)
      crowds[n] = table.rivals[owners[n]] > kListed && first + n * step < members.count ? 0 : -1;
#pragma unroll
    for (int n = 0; n < N; ++n) {
      if (crowds[n] == 0)
        crowds[n] = table.listed(owners[n], kListed), values[n] = *members.src.address_of(place_at(n));
    }
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const Three at = place_at(n);
      if (crowds[n] >= 0)
        visit(crowds[n] * table.lanes.divisor + at.outer * members.row_length() + at.inner, term_of(p, values[n]));
    }
  }
  cuda::end_phase();
}

template <class T>
__device__ void conclude_crowds(const Params& p, const Members<T>& members, const Claims<T>& table,
                                const Targets<T>& targets, int crowds) {
  using Format = FixedPoint<Wide<T>>;
  meet_crowds(p, members, table,
              [&](int cell, Wide<T> term) { cuda::raise_atomically(table.sizes + cell, Format::size_of(term)); });
  meet_crowds(p, members, table, [&](int cell, Wide<T> term) {
    Limb left_over = 0;
    Format::add_limbs(table.sums, cell, table.format.encode(term, table.sizes[cell], left_over));
  });
  cuda::for_each_in_grid(crowds * table.lanes.divisor, [&](int cell) {
    int crowd = cell;
    int outer = table.lanes.peel(crowd);
    const int column = members.src.inner.peel(outer);
    const int owner = table.crowd_owners[crowd];
    const Three at = {outer, table.keys[owner], column};
    const auto sum = cuda::load_pack<Format::kLimbs>(table.sums + Long{cell} * Format::kLimbs);
    const Partial<Wide<T>> total[1] = {{table.format.decode(sum, 0, table.sizes[cell])}};
    targets.template store<true>(kSum, p, at, targets.template load_self<1>(p, at, true), total,
                                 table.rivals[owner] + 1);
  });
}

template <class T, int V>
__global__ void __launch_bounds__(cuda::kPhasedThreads, 2)
    atomic_claims(const __grid_constant__ Params p, const __grid_constant__ Members<T> members,
                  const __grid_constant__ Claims<T> table, const __grid_constant__ Targets<T> targets) {
  cuda::await_turn();
  cuda::clear_in_grid(table.columns);
  cuda::for_each_in_grid(table.entries, [&](unsigned entry) {
    unsigned key[1];
    members.keys.read({entry}, key);
    table.keys[entry] = key[0];
  });
  cuda::end_phase();
  cuda::for_each_in_grid(table.entries, [&](int entry) { table.claim(entry, members.keys.slots); });
  cuda::end_phase();

  const int crowds = *table.crowd_count;
  conclude_lists<T, V>(p, members, table, targets);
  if (crowds > 0) conclude_crowds(p, members, table, targets, crowds);
}

template <class T, int V>
void launch(const Context& context, const Problem& given) {
  const Params& p = given.params;
  const Long most_crowds = p.entries / (kListed + 2);
  const Long buckets = p.slots <= 8 * p.entries ? p.slots : 4 * p.entries;
  Claims<T> table{FixedPoint<Wide<T>>(p.options.dim_length), static_cast<int>(p.entries),
                  static_cast<unsigned>(buckets), cuda::Divider(given.lanes())};
  const auto carve = [&](Carver& carver) {
    table.claims = carver.take<unsigned>(buckets);
    table.rivals = carver.take<int>(p.entries);
    table.crowd_count = carver.take<int>(1);
    table.sizes = carver.take<unsigned>(most_crowds * given.lanes());
    table.sums = carver.take<Limb>(most_crowds * given.lanes() * table.format.kLimbs);
    table.columns = carver.taken();
    table.keys = carver.take<unsigned>(p.entries);
    table.lists = carver.take<int>((kListed + 1) * p.entries);
    table.crowd_owners = carver.take<int>(most_crowds);
  };
  cuda::Launcher launcher(context);
  run_with_stand_ins(launcher, given, carve, [&](const Problem& problem) {
    copy_self_to_out(launcher, problem);
    clear_record(context, problem);
    const Long threads = greater(p.entries, p.entries * given.lanes() / (V * kVectorsPerThread<T, V>));
    cuda::launch_phases<atomic_claims<T, V>>(context, ceil_div<Long>(threads, cuda::kPhasedThreads), p,
                                             Members<T>(context, problem), table, Targets<T>(problem, V));
  });
}

bool applies(const Problem& problem) { return sums_in_fixed_point(problem); }

void run(const Context& context, const Problem& problem) {
  with_float_rows(problem, [&](auto element, auto lanes) {
    constexpr int kMostSumsInRegisters = 4;
    launch<decltype(element), lesser<int>(lanes(), kMostSumsInRegisters)>(context, problem);
  });
}

}  // namespace

const Kernel<Problem> kAtomicClaims = {"atomic_claims", applies, run};

}  // namespace millpond::scatter
