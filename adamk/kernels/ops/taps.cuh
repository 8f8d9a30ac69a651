// Keeps hidden states for a draft. They lie in pages with the KV cache's numbers, and no launch reads them.
#pragma once
#include "sync/roles.cuh"

// `tap` is the hidden state's place among those that are kept, or -1.
template <int TAPS, int WIDTH, class K> DEV void keep_tap(Consumer<K>& c, int tap, int row, int column, float value) {
  if (tap < 0 || !c.args.taps || !c.length(row)) return;
  u32 slot = c.slot(row, c.length(row) - 1);
  u64 page = read_only<u32>(c.args.key_tables + row * c.args.table_stride + slot / K::PAGE_TOKENS * 4);
  u64 entry = (page * K::PAGE_TOKENS + slot % K::PAGE_TOKENS) * TAPS + tap;
  store(c.args.taps + (entry * WIDTH + column) * 2, narrow<typename K::Type>(value));
}
