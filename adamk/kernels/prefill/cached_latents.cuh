// The helper kernels that read a cache of latents. ops/latent_tile.cuh says how a token lies in it.
#pragma once
#include "ops/latent_tile.cuh"
#include "prefill/gathered_keys.cuh"

template <class S> DEV u64 latent_entry(u64 pool, u64 place) { return pool + place * (S::RANK + S::TURNED); }

// A gathered key is the latent and then the turned key. A gathered value is the latent.
template <class S, class Args> DEV void gather_latents(const Args& args) {
  constexpr u32 VALUE_PIECES = S::RANK / PIECE_COLUMNS, PIECES = VALUE_PIECES + S::TURNED / PIECE_COLUMNS;
  u32 total = read_only<int>(args.tokens) * PIECES;
  for (u32 i = sm_index() * S::THREADS + thread_index(); i < total; i += args.blocks * S::THREADS) {
    u32 piece = i % PIECES, half = PIECES / 2;
    uint4 key = {};
    if (int place = read_only<int>(args.places + i / PIECES * 4); place >= 0)
      key = read_only<uint4>(latent_entry<S>(piece < half ? args.keys : args.values, place) + piece % half * 16);
    // Other sequences multiply this value by 0, which would pass a NaN on to them. A key spoils only those that see it.
    uint4 value = key;
    auto zero = [](u32 pair) { return S::Type::low(pair) * 0.f + S::Type::high(pair) * 0.f; };
    if (zero(value.x) + zero(value.y) + zero(value.z) + zero(value.w) != 0.f) key.x = ~0u, value = {};
    store(args.gathered_keys + (u64)i * 16, key);
    if (piece < VALUE_PIECES) store(args.gathered_values + ((u64)(i / PIECES) * VALUE_PIECES + piece) * 16, value);
  }
}

// For a wide pass. A block takes up to 8 heads of one row. Its queries are as gathered keys, and its results as gathered values.
template <class S, class Args> DEV void attend_rows(const Args& args) {
  using Softmax = LatentSoftmax<S, typename S::Type, S::THREADS / LANES>;
  constexpr int RUNS = Softmax::RUNS, HEAD_SETS = ceil_div(S::HEADS, 8), TOKENS = 16;
  int row = sm_index() / HEAD_SETS, head = sm_index() % HEAD_SETS * 8 + lane_index() / 4;
  Softmax softmax{thread_index() / LANES, lane_index()};
  u64 own = (u64)row * S::HEADS + least(head, S::HEADS - 1);
#pragma unroll
  for (int run = 0; run <= RUNS; run++) {
    u64 piece = args.input0 + (own * (S::RANK + S::TURNED) + run / RUNS * S::RANK + softmax.column(run)) * 2;
    softmax.queries[run] = softmax.holds(run) ? read_only<uint4>(piece) : uint4{0, 0, 0, 0};
  }
  int length = read_only<int>(args.lengths + row * 4);
#pragma unroll 1
  for (int first = 0; first < length; first += TOKENS) {
    u64 page = read_only<int>(args.tables + (row * args.row_pages + first / S::PAGE_TOKENS) * 4);
    uint4 pieces[2][RUNS + 1];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      u64 place = page * S::PAGE_TOKENS + least(first + half * 8 + lane_index() / 4, length - 1) % S::PAGE_TOKENS;
      softmax.fetch(pieces[half], [&](bool is_value, int byte) { return read_only<uint4>(latent_entry<S>(is_value ? args.values : args.keys, place) + byte); });
    }
    softmax.add(pieces[0], pieces[1], length - first, 0);
  }
  float total = softmax.total_weight(), inverse = length ? quotient(1.f, total) : 0.f;
#pragma unroll
  for (int run = 0; run < RUNS; run++) {
    auto pair = [&](int i) { return S::Type::pack(softmax.sum(run, i) * inverse, softmax.sum(run, i + 1) * inverse); };
    if (head < S::HEADS && softmax.holds(run)) store(args.output0 + (own * S::RANK + softmax.column(run)) * 2, uint4{pair(0), pair(2), pair(4), pair(6)});
  }
}
