// Projections that read just the experts that some row of the step chose, each once.
//
// Each warp works that set out for itself from the routes. The value between the experts' matrices has a part for each
// choice of each row, as it has when rows take turns. Which SM writes a part depends on the routes, and an idle row's are
// not written at all, so that value is handed over behind a counter.
#pragma once
#include "ops/projection.cuh"
#include "ops/route.cuh"

// In ascending order, so that the order of a row's sum does not depend on what the other rows chose.
template <class K> struct StepExperts {
  static constexpr int LANE_EXPERTS = 8, WORD_LANES = LANES / LANE_EXPERTS;
  static constexpr int CHOICES = K::BATCH * K::TOP, TURNS = ceil_div(CHOICES, LANES);
  int count = 0;
  int first, own = 0;  // the places of this lane's experts
  u32 offsets = 0;     // of those, four bits each, from the first that it could have

  // A step of idle rows takes their experts, so that no SM's share is ever empty. The whole warp calls this.
  template <class Read> DEV explicit StepExperts(Read expert_of) {
    int lane = lane_index();
    bool all_idle = !any_lane(is_live(lane) || is_live(lane + LANES));
    u32 words[ceil_div(K::EXPERTS, LANES)] = {}, mine = 0;
#pragma unroll 4
    for (int turn = 0; turn < TURNS; turn++) {
      u32 i = least(turn * LANES + lane, CHOICES - 1), row = i / K::TOP, expert = expert_of(row, i % K::TOP);
      u32 bit = u32(all_idle || is_live(row)) << expert % LANES;
#pragma unroll
      for (int word = 0; word * LANES < K::EXPERTS; word++) words[word] |= expert / LANES == word ? bit : 0;
    }
    first = 0;
#pragma unroll
    for (int word = 0; word * LANES < K::EXPERTS; word++) {
      u32 all = lane_union(words[word]), shift = lane % WORD_LANES * LANE_EXPERTS;
      if (lane / WORD_LANES == word) mine = all >> shift, first = count + bit_count(all & (1u << shift) - 1);
      count += bit_count(all);
    }
#pragma unroll
    for (u32 offset = 0; offset < LANE_EXPERTS; offset++)
      if (mine >> offset & 1) offsets |= offset << 4 * own++;
  }

  DEV StepExperts() : StepExperts([](int row, int choice) { return Routes<K>::word(row, choice) & Routes<K>::EXPERT_MASK; }) {}

  static DEV StepExperts awaited(Loader<K>& loader) {
    return StepExperts([&](int row, int choice) { return Routes<K>::expert(loader, row, choice); });
  }

  // The whole warp calls this, with one place.
  DEV int at(int place) const {
    u32 nth = place - first;
    return lane_maximum(nth < own ? lane_index() * LANE_EXPERTS + (offsets >> 4 * nth) % LANE_EXPERTS : 0);
  }

  // Which of the row's choices the expert is, or -1.
  static DEV int choice_of(int row, u32 expert) {
    int found = -1;
    if (!is_live(row)) return found;
#pragma unroll
    for (int choice = 0; choice < K::TOP; choice++)
      if ((Routes<K>::word(row, choice) & Routes<K>::EXPERT_MASK) == expert) found = choice;
    return found;
  }

  // The experts' outputs lie end to end, and are divided among the SMs that `fewest` gives any of K::TOP experts' to.
  // Calls `visit` for each expert that this SM has outputs of, with those.
  template <class S, class Role, class Visit> DEV void for_my_share(Role& role, Span fewest, Visit visit) const {
    constexpr u32 SIZE = S::EXPERT_OUTPUTS, GRANULES = SIZE / S::GRANULE, SHARES = least(K::SMS, K::TOP * GRANULES);
    static_assert(SIZE % S::GRANULE == 0 && (u64)K::EXPERTS * GRANULES * SHARES < 1ull << 32, "shares are whole granules");
    u32 share = SHARES == K::SMS ? sm_index() : fewest.begin / S::GRANULE;
    int begin = count * GRANULES * share / SHARES * S::GRANULE, end = count * GRANULES * (share + 1) / SHARES * S::GRANULE;
#pragma unroll 1
    for (int start = begin - (u32)begin % SIZE; start < end; start += SIZE) {
      role.turn = at((u32)start / SIZE);
      visit(Span{greatest(begin - start, 0), least(end - start, SIZE)}, Round{start <= begin, start + (int)SIZE >= end});
    }
  }

 private:
  static DEV bool is_live(int row) { return row < K::BATCH && Launch<K>::length(row); }
};

// ---- into the experts: all rows meet each expert, and those that chose it keep the result ----

template <class S, class K> DEV void load_step_experts(Loader<K>& loader, Span fewest) {
  if (fewest.size() == 0) return;
  auto load = [&](Span outputs, Round round) { load_weights<S>(loader, outputs, round); };
  StepExperts<K>::awaited(loader).template for_my_share<S>(loader, fewest, load);
}

template <class S, class K> DEV void project_step_experts(Consumer<K>& c, Span fewest) {
  if (fewest.size() == 0) return (void)c.enter(fewest);
  StepExperts<K>().template for_my_share<S>(c, fewest, [&](Span outputs, Round round) {
    c.renumber(c.turn);
    Projection<S, K>{c}.run(outputs, round);
  });
}

// ---- out of them: each block of outputs adds up all the experts' products ----

template <class S, class K> DEV void load_expert_sum(Loader<K>& loader, Span outputs) {
  if (outputs.size() == 0) return;
  auto experts = StepExperts<K>::awaited(loader);
#pragma unroll 1
  for (int first = outputs.begin; first < outputs.end; first += S::BLOCK_OUTPUTS) {
#pragma unroll 1
    for (int place = 0; place < experts.count; place++) {
      loader.turn = experts.at(place);
      load_weights<S>(loader, {first, least(first + S::BLOCK_OUTPUTS, outputs.end)}, {first == outputs.begin && place == 0});
    }
  }
}
