// What prefill does around a library's attention, which reads no pages, no FP8 and no sinks.
#pragma once
#include "core/block_reduce.cuh"
#include "core/words.cuh"
#include "ops/elementwise.cuh"

// Eight neighbouring numbers of the cache, in 16 bits.
template <class S> DEV uint4 cached_piece(u64 pool, u64 piece, float scale) {
  if constexpr (!CACHES_FP8<S>) return read_only<uint4>(pool + piece * 16);
  uint2 bytes = read_only<uint2>(pool + piece * 8);
  uint4 pairs = fp8_to_fp16(bytes.x, bytes.y);
  auto scaled = [&](u32 pair) { return S::Type::pack(Fp16::low(pair) * scale, Fp16::high(pair) * scale); };
  return {scaled(pairs.x), scaled(pairs.y), scaled(pairs.z), scaled(pairs.w)};
}

template <class S, class Args> DEV void gather_keys(const Args& args) {
  constexpr u32 HEAD_PIECES = S::HEAD_DIM / 8, PIECES = S::KV_HEADS * HEAD_PIECES;
  float key_scale = 1, value_scale = 1;
  if constexpr (CACHES_FP8<S>) key_scale = S::key_scale(args.layer), value_scale = S::value_scale(args.layer);
  u32 total = read_only<int>(args.tokens) * PIECES;
  for (u32 i = sm_index() * S::THREADS + thread_index(); i < total; i += args.blocks * S::THREADS) {
    uint4 key = {}, value = {};
    if (int place = read_only<int>(args.places + i / PIECES * 4); place >= 0) {
      u64 entry = ((u64)(place / S::PAGE_TOKENS) * S::KV_HEADS + i % PIECES / HEAD_PIECES) * S::PAGE_TOKENS + place % S::PAGE_TOKENS;
      key = cached_piece<S>(args.keys, entry * HEAD_PIECES + i % HEAD_PIECES, key_scale);
      value = cached_piece<S>(args.values, entry * HEAD_PIECES + i % HEAD_PIECES, value_scale);
    }
    // Other sequences multiply this value by 0, which would pass a NaN on to them. A key spoils only those that see it.
    if constexpr (S::SCORED) {
      auto zero = [](u32 pair) { return S::Type::low(pair) * 0.f + S::Type::high(pair) * 0.f; };
      if (zero(value.x) + zero(value.y) + zero(value.z) + zero(value.w) != 0.f) key.x = ~0u, value = {};
    }
    store(args.gathered_keys + (u64)i * 16, key), store(args.gathered_values + (u64)i * 16, value);
  }
}

template <class S> DEV float sink_of(u64 sinks, int head) { return sinks ? widen<typename S::Type>(read_only<u16>(sinks + head * 2)) : -infinity(); }

// A softmax over all keys is the mean of those over its parts, weighted by each part's sum of exponentials.
template <class S, class Args> DEV void join_parts(const Args& args) {
  using Type = typename S::Type;
  constexpr u32 HEAD_PIECES = S::HEAD_DIM / 8;
  u32 i = sm_index() * S::THREADS + thread_index(), head = i / HEAD_PIECES % S::HEADS, token = i / (HEAD_PIECES * S::HEADS);
  if (token >= args.tokens) return;
  bool shares = args.shared && token < read_only<int>(args.sharers);
  u64 at = (head * args.own_stride + token) * 4;
  float own = read_only<float>(args.own_sums + at);
  if (!(shares || args.sinks) || own - own != 0.f) {  // Padding sees no key, and has an infinite sum.
    if (i % HEAD_PIECES == 0) store(args.sums + at, own);
    return;
  }
  float other = shares ? read_only<float>(args.shared_sums + (head * args.shared_stride + token) * 4) : -infinity();
  float sink = sink_of<S>(args.sinks, head), top = fmaxf(fmaxf(own, other), sink);
  own = power_of_two((own - top) * LOG2_E), other = power_of_two((other - top) * LOG2_E);
  float total = own + other + power_of_two((sink - top) * LOG2_E), inverse = quotient(1.f, total);
  if (i % HEAD_PIECES == 0) store(args.sums + at, top + logf(total));
  uint4 a = read_only<uint4>(args.own + (u64)i * 16), b = shares ? read_only<uint4>(args.shared + (u64)i * 16) : uint4{};
  auto mean = [&](u32 x, u32 y) {
    return Type::pack((Type::low(x) * own + Type::low(y) * other) * inverse, (Type::high(x) * own + Type::high(y) * other) * inverse);
  };
  store(args.own + (u64)i * 16, uint4{mean(a.x, b.x), mean(a.y, b.y), mean(a.z, b.z), mean(a.w, b.w)});
}

// The softmax between two matrix products. A block takes one head of one query, and reads its products twice.
template <class S, class Args> DEV void weigh_keys(const Args& args) {
  constexpr int GROUP = S::HEADS / S::KV_HEADS;
  int queries = args.queries, keys = args.keys, row = sm_index(), head = row / (queries * GROUP) * GROUP + row % GROUP;
  uint2 view = read_only<uint2>(args.views + row / GROUP % queries * 8);
  Span seen{int(view.x - args.first_key), int(view.y - args.first_key)};
  // Of four keys, in units of log 2.
  auto scores_at = [&](int first, float (&scores)[4]) {
    u32 products[4] = {};
    if (first < seen.end && first + 4 > seen.begin) load_words<4>(products, args.products + ((u64)row * keys + first) * 4);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if (!seen.holds(first + i)) scores[i] = -infinity();
      else if constexpr (requires { S::CAP; }) scores[i] = op_tanh(as_float(products[i]) * (S::SCALE / S::CAP)) * (S::CAP * LOG2_E);
      else scores[i] = as_float(products[i]) * (S::SCALE * LOG2_E);
    }
  };
  float sink = sink_of<S>(args.sinks, head) * LOG2_E, top = fmaxf(sink, -1e30f), total = 0, scores[4];
  for (int first = thread_index() * 4; first < keys; first += S::THREADS * 4) {
    scores_at(first, scores);
    float higher = fmaxf(top, fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3])));
    total = total * power_of_two(top - higher) + sum_of<4>([&](int i) { return power_of_two(scores[i] - higher); });
    top = higher;
  }
  float highest = block_maximum<S::THREADS>(top);
  total = block_sum<S::THREADS>(total * power_of_two(top - highest)) + power_of_two(sink - highest);
  float inverse = seen.size() ? quotient(1.f, total) : 0.f;
  for (int first = thread_index() * 4; first < keys; first += S::THREADS * 4) {
    scores_at(first, scores);
    auto pair = [&](int i) { return S::Type::pack(power_of_two(scores[i] - highest) * inverse, power_of_two(scores[i + 1] - highest) * inverse); };
    store(args.weights + ((u64)row * keys + first) * 2, uint2{pair(0), pair(2)});
  }
}
