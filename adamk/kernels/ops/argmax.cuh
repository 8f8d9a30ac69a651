// Stores the logits, picks each row's token and ends the launch.
//
// A key is a logit's order-preserving bits above its inverted token id, so the largest key is the first of the
// largest logits in whatever order SMs arrive. A logit that is not finite beats every other.
#pragma once
#include "sync/roles.cuh"

constexpr u32 NOT_FINITE = ~0u;

template <class K> DEV u64& best_key(int warp, int row) { return shared<u64>(K::BEST_KEYS)[row * K::CONSUMER_WARPS + warp]; }

template <class K> DEV void clear_best(Consumer<K>& c) {
  if (c.lane < K::BATCH) best_key<K>(c.warp, c.lane) = 0;
  if (K::BATCH > LANES && c.lane + LANES < K::BATCH) best_key<K>(c.warp, c.lane + LANES) = 0;
  sync_warp();
}

// The whole warp calls this; lanes without a token of their own repeat another lane's.
template <class K> DEV void offer_logit(Consumer<K>& c, int row, int token, bool mine, float logit) {
  if (mine) store(c.args.logits + (u32)(row * K::VOCABULARY + token) * 4, logit);
  u32 bits = logit == 0.f ? 0u : as_bits(logit);  // -0 ties with +0
  u32 rank = (bits & 0x7f800000u) == 0x7f800000u ? NOT_FINITE : bits >> 31 ? ~bits : bits | 1u << 31;
  u32 top = lane_maximum(rank);
  u64 key = (u64)top << 32 | lane_maximum(rank == top ? ~(u32)token : 0u);
  if (u64& best = best_key<K>(c.warp, row); c.lane == 0 && key > best) best = key;
}

template <class K> constexpr bool SHARDED = requires { K::RANKS; };

template <class K> DEV void fence_results() {
  if constexpr (SHARDED<K>) fence_for_peers();
  else fence();
}

template <class K> DEV void offer_best(Consumer<K>& c, int row, u64 slot) {
  u64 key = 0;
#pragma unroll
  for (int warp = 0; warp < c.WARPS; warp++) key = key < best_key<K>(warp, row) ? best_key<K>(warp, row) : key;
  atomic_maximum(slot, key);
}

template <class K> DEV void choose_token(Consumer<K>& c, int row, u64 slot) {
  const Args& args = c.args;
  u64 key = atomic_take(slot);
  if constexpr (SHARDED<K>) key = best_of_ranks(c, row, key);
  int token = has_fault(args) || key >> 32 == NOT_FINITE ? -1 : (int)~(u32)key;
  reinterpret_cast<int*>(args.next_tokens)[row] = token;
  if (args.advance && c.length(row)) {  // a row that failed goes idle
    reinterpret_cast<int*>(args.tokens)[row] = greatest(token, 0);
    reinterpret_cast<int*>(args.lengths)[row] = token < 0 ? 0 : c.length(row) + 1;
  }
}

// The last SM to get here does the rest, so nobody waits, and every SM has read the inputs that `advance` overwrites.
template <class K> DEV void choose_tokens(Consumer<K>& c) {
  const Args& args = c.args;
  c.sync();
  c.mark();
  if (c.warp) return;
  int row = c.lane;
  u64 slot = args.scratch + BEST_OFFSET + row * 8;
  bool has_second = K::BATCH > LANES && row + LANES < K::BATCH;
  if (row < K::BATCH) offer_best(c, row, slot);
  if (has_second) offer_best(c, row + LANES, slot + LANES * 8);
  fence_results<K>();
  sync_warp();
  u32 earlier = from_lane(c.lane ? 0u : atomic_add(args.scratch + ARRIVALS_OFFSET, 1), 0);
  if (earlier < K::SMS - 1 || row >= K::BATCH) return;
  fence_results<K>();
  choose_token(c, row, slot);
  if (has_second) choose_token(c, row + LANES, slot + LANES * 8);
  if (row == 0) store_relaxed(args.scratch + ARRIVALS_OFFSET, 0), store_relaxed(args.scratch + K::LAUNCHES, c.number() + 1);
}
