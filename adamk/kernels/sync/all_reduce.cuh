// How the ranks of a sharded model meet, inside the steps that they all run alike.
//
// A rank writes into its peers' memory and polls only its own. args.peers holds, for each rank, the addresses of its
// scratch and of its logits.
#pragma once
#include "ops/argmax.cuh"
#include "sync/handover.cuh"

DEV u64 scratch_of(const Args& args, int rank) { return read_only<u64>(args.peers + rank * 16); }
DEV u64 logits_of(const Args& args, int rank) { return read_only<u64>(args.peers + rank * 16 + 8); }

// One all-reduce. The thread that owns an output sends its term to every rank as a tagged word, and then adds up the
// words that it got, its own among them, in the order of the ranks. So all ranks get the same bits.
//
// Turns alternate between two sets of words. A peer comes back to a set only after it has had this thread's term of the
// turn between, which this thread sends after it has read that set.
template <class B, class K> struct AllReduce {
  u32 turn;

  DEV explicit AllReduce(Consumer<K>& c) : turn(B::TURNS > 1 ? c.number() * B::TURNS + c.layer() : c.number()) {}

  DEV float send(Consumer<K>& c, int row, int column, bool mine, float term) const {
    u32 word = (as_bits(term) & ~TAG_BITS) | tag(), at = offset(c.args.rank, row, column);
#pragma unroll
    for (int rank = 0; rank < K::RANKS; rank++)
      if (mine) store_to_peer(scratch_of(c.args, rank) + at, word);
    return term;
  }

  DEV float sum(Consumer<K>& c, int row, int column) const {
    u32 words[K::RANKS];
    c.dog.wait(B::SITE, [&] {
      u32 wrong = 0;
#pragma unroll
      for (int rank = 0; rank < K::RANKS; rank++) wrong |= tag() ^ (words[rank] = load_from_peer(c.args.scratch + offset(rank, row, column)));
      return !(wrong & TAG_BITS);
    });
    return sum_of<K::RANKS>([&](int rank) { return untagged(words[rank]); });
  }

 private:
  DEV u32 tag() const { return (turn / 2 + 1) & TAG_BITS; }
  DEV u32 offset(u32 rank, int row, int column) const { return B::WORDS + (((turn % 2 * K::RANKS + rank) * K::BATCH + row) * B::STRIDE + column) * 4; }
};

// As offer_logit, where each rank has a part of the vocabulary. A peer is done with its last logits, since it has
// taken part in this launch's all-reduces.
template <class K> DEV void share_logit(Consumer<K>& c, int row, int column, bool mine, float logit) {
  int token = (int)c.args.rank * (K::VOCABULARY / K::RANKS) + column;
#pragma unroll 1
  for (int other = 1; other < K::RANKS; other++)
    if (mine) store_to_peer(logits_of(c.args, ((u32)c.args.rank + other) % K::RANKS) + (u32)(row * K::VOCABULARY + token) * 4, as_bits(logit));
  offer_logit(c, row, token, mine, logit);
}

// The best of the ranks' keys for a row. A rank sends its key after all its logits, so a launch ends only when every
// rank's are in place, and fails if any rank's has.
template <class K> DEV u64 best_of_ranks(Consumer<K>& c, int row, u64 key) {
  constexpr u64 KEY_TAG_BITS = (u64)TAG_BITS << 24;  // ones in any inverted token id
  constexpr u64 FAILED = KEY_TAG_BITS;                // lower than any key
  auto offset = [&](int rank) { return K::RANK_KEYS + (rank * K::BATCH + row) * 8; };
  u64 tag = (u64)((c.number() + 1) & TAG_BITS) << 24, sent = has_fault(c.args) ? FAILED : key;
#pragma unroll 1
  for (int rank = 0; rank < K::RANKS; rank++) store_key_to_peer(scratch_of(c.args, rank) + offset(c.args.rank), (sent & ~KEY_TAG_BITS) | tag);
#pragma unroll 1
  for (int rank = 0; rank < K::RANKS; rank++) {
    u64 theirs;
    c.dog.wait(K::RANK_KEYS_SITE, [&] { return ((theirs = load_key_from_peer(c.args.scratch + offset(rank))) & KEY_TAG_BITS) == tag; });
    theirs |= KEY_TAG_BITS;
    if (theirs == FAILED) report_fault(c.args, K::FAILED_RANK_SITE, c.layer());
    key = key < theirs ? theirs : key;
  }
  fence_for_peers();
  return key;
}
