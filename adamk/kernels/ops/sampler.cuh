// Draws one row's token in one block: penalties, prefix tree, temperature, top-k and top-p. The PyTorch version, which explains
// the draw, is runtime/serving/draw.py.
//
// Nothing is sorted. Top-k and top-p each find the lowest score that they keep, a digit at a time, from histograms.
// These count in integers, so a draw does not depend on the order in which threads arrive.
#pragma once
#include "core/block_reduce.cuh"
#include "ops/elementwise.cuh"

// Bits that order as the floats do.
DEV u32 rank_of(float x) {
  u32 bits = x == 0.f ? 0u : as_bits(x);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

DEV u32 mixed(u32 x, u32 salt) {
  x = (x ^ x >> 16) * 0x21f0aaadu ^ salt;
  x = (x ^ x >> 15) * 0x735a2d97u;
  x = (x ^ x >> 15) * 0x21f0aaadu;
  return x ^ x >> 16;
}

// The tokens that may be drawn, by their index: all of them, or the children of a node.
template <class S> struct Candidates {
  static constexpr int THREADS = S::THREADS, BINS = 1 << S::DIGIT_BITS, OWN_BINS = BINS / THREADS;
  const float* scores;
  int count;
  const Node* nodes = nullptr;

  DEV int token(int index) const { return nodes ? nodes[index].token : index; }

  // Loads a batch before it visits any, to keep enough loads in flight for one SM. Whole warps call `between`.
  template <class Visit, class Between> DEV void each(Visit visit, Between between) const {
    constexpr int BATCH = 8;
#pragma unroll 1
    for (int base = 0; base < count; base += BATCH * THREADS) {
      float batch[BATCH];
      int first = base + thread_index();
#pragma unroll
      for (int i = 0; i < BATCH; i++) batch[i] = first + i * THREADS < count ? scores[first + i * THREADS] : 0.f;
#pragma unroll
      for (int i = 0; i < BATCH; i++)
        if (first + i * THREADS < count) visit(first + i * THREADS, batch[i]);
      between();
    }
  }

  template <class Visit> DEV void each(Visit visit) const { each(visit, [] {}); }

  // The first of the largest, or -1 if a score is not finite.
  DEV int largest() const {
    u32 best = 0, where = 0;
    each([&](int index, float x) {
      u32 rank = (as_bits(x) & 0x7f800000u) == 0x7f800000u ? ~0u : rank_of(x);
      if (rank > best) best = rank, where = index;
    });
    u64 key = block_maximum<THREADS>((u64)best << 32 | ~where);
    return key >> 32 == ~0u ? -1 : (int)~(u32)key;
  }

  // Going down from the largest score: the rank at which the weights, of ranks from `floor` up, reach goal(their sum).
  template <class Weight, class Goal> DEV u32 cut(u32 floor, Weight weight, Goal goal) const {
    u32 *bins = shared<u32>(S::HISTOGRAM), *warps = shared<u32>(0), *found = shared<u32>(S::FOUND);
    u32 *own = bins + thread_index() * OWN_BINS, prefix = 0, wanted = 0;
    int lane = lane_index(), warp = thread_index() / LANES;
#pragma unroll 1
    for (int high = 32, low; high; high = low) {
      low = greatest(high - S::DIGIT_BITS, 0);
      for (int i = 0; i < OWN_BINS; i++) own[i] = 0;
      sync_block();
      each([&](int, float x) {
        u32 rank = rank_of(x);
        if (rank < floor || (u64)(rank ^ prefix) >> high) return;
        if (u32 amount = weight(x)) atomic_add((u64)(bins + ((rank ^ prefix) >> low)), amount);
      });
      sync_block();
      u32 mine = 0;
      for (int i = 0; i < OWN_BINS; i++) mine += own[i];
      u32 upwards = mine;  // this lane's bins and those of the higher lanes
#pragma unroll
      for (int distance = 1; distance < LANES; distance *= 2) {
        u32 theirs = from_lane(upwards, (lane + distance) % LANES);
        if (lane + distance < LANES) upwards += theirs;
      }
      if (lane == 0) warps[warp] = upwards;
      sync_block();
      u32 of_warp = lane < THREADS / LANES ? warps[lane] : 0;
      if (high == 32) wanted = goal(lane_total(of_warp));
      u32 above = upwards - mine + lane_total(lane > warp ? of_warp : 0);
      for (int i = OWN_BINS - 1; i >= 0; above += own[i--])
        if (above < wanted && wanted <= above + own[i]) found[0] = thread_index() * OWN_BINS + i, found[1] = wanted - above;
      sync_block();
      prefix |= found[0] << low, wanted = found[1];
    }
    return prefix;
  }

  DEV int draw(const Settings& settings, int likeliest) const {
    float top = scores[likeliest], coldness = (float)settings.coldness * LOG2_E;
    auto weight = [&](float x) { return power_of_two((x - top) * coldness); };
    u32 floor = 0, top_k = settings.top_k;
    if (top_k && top_k < count) floor = cut(0, [](float) { return 1u; }, [&](u32) { return top_k; });
    if (double top_p = settings.top_p; top_p < 1) {
      float sum = 0;
      each([&](int, float x) { sum += rank_of(x) < floor ? 0.f : weight(x); });
      float unit = quotient(0x1p31f, block_sum<THREADS>(sum));
      floor = cut(floor, [&](float x) { return (u32)(weight(x) * unit + 0.5f); }, [&](u32 total) { return (u32)(top_p * (total - 1)) + 1; });
    }

    u32 first = mixed((u32)settings.seed, (u32)settings.drawn), second = mixed((u64)settings.seed >> 32, first);
    u32 best = 0, where = likeliest, bar = 0;  // the bits of positive floats, which order as they do
    each(
        [&](int index, float x) {
          float uniform = fminf(((float)mixed(token(index) + first, second) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
          // The waiting time is at least `uniform`, so nearly every token loses without a logarithm.
          if (rank_of(x) < floor || weight(x) <= as_float(bar) * uniform) return;
          if (u32 speed = as_bits(quotient(weight(x), -log1pf(-uniform))); speed > best) best = speed, where = index;
        },
        [&] { bar = lane_maximum(best); });
    return ~(u32)block_maximum<THREADS>((u64)best << 32 | ~where);
  }
};

template <class S, class Args> DEV void sample(const Args& args) {
  int row = sm_index(), slot = read_only<int>(args.slots + row * 4);
  Settings& settings = reinterpret_cast<Settings*>(args.settings)[slot];
  const float* logits = reinterpret_cast<const float*>(args.logits) + (u64)row * S::VOCABULARY;
  int *counts = reinterpret_cast<int*>(args.counts) + (u64)slot * S::VOCABULARY, *chosen = reinterpret_cast<int*>(args.chosen) + row;
  float presence = settings.presence_penalty, frequency = settings.frequency_penalty, repetition = settings.repetition_penalty;
  bool failed = *chosen < 0, penalised = presence != 0 || frequency != 0 || repetition != 1;
  const Node* tree = reinterpret_cast<const Node*>(settings.tree);

  Candidates<S> candidates{logits, S::VOCABULARY};
  int index = candidates.largest(), first_child = 0;
  failed |= index < 0;
  if (tree) {
    Node node = tree[settings.node];
    first_child = node.first_child, candidates.nodes = tree + first_child, candidates.count = node.children;
  }
  bool drawing = !failed && candidates.count;  // a leaf is a step past the request's end
  if (drawing && (tree || penalised)) {
    float* scores = reinterpret_cast<float*>(args.scratch) + (u64)row * S::VOCABULARY;
#pragma unroll 8
    for (int i = thread_index(); i < candidates.count; i += S::THREADS) {
      int token = candidates.token(i), count = penalised ? read_only<int>((u64)(counts + token)) : 0;
      float x = read_only<float>((u64)(logits + token));
      if (count) x = (x > 0 ? quotient(x, repetition) : x * repetition) - (frequency * (count >> 1) + (count > 1 ? presence : 0));
      scores[i] = fminf(fmaxf(x, -3e38f), 3e38f);
    }
    sync_block();
    candidates.scores = scores, index = candidates.largest();
  }
  if (drawing && settings.coldness > 0) index = candidates.draw(settings, index);

  sync_block();  // every thread has read what now changes
  if (thread_index()) return;
  int token = drawing ? candidates.token(index) : 0;
  *chosen = failed ? -1 : token, reinterpret_cast<int*>(args.tokens)[row] = token;
  if (!drawing) return;
  settings.drawn++;
  if (tree) settings.node = first_child + index;
  if (penalised) counts[token] += 2;
}
