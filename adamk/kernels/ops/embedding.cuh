// The embedding lookup: each SM publishes its columns of every row's token. A draft's table has the rows' own inputs.
#pragma once
#include "sync/handover.cuh"

template <class S, class K> DEV void embed(Consumer<K>& c, Span columns) {
  if (!c.enter(columns)) return;
  c.mark(), c.mark();
  u64 table = S::table(c);
#pragma unroll 1
  for (int i = c.tid; i < K::BATCH * columns.size(); i += c.THREADS) {
    int row = i / columns.size(), column = columns.begin + i % columns.size();
    u16 bits = read_only<u16>(table + ((u64)(requires { S::BY_ROW; } ? row : c.token(row)) * S::WIDTH + column) * 2);
    S::finish(c, row, column, widen<typename K::Type>(bits));
  }
}
