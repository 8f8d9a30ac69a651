// How values pass from SM to SM. B, the generated struct of one buffer, says which of two forms its readers need.
//
// Tagged words are their own flag: one trip through L2 and no fence. A word is a float32 whose low 8 bits are
// replaced by a tag that counts launches and layers. Tags wrap, which is safe because every word of a buffer is
// written once for each version, in idle rows too, and the check pass proves that no word is written again before
// its readers are done.
//
// Packed values are 16 bits wide and lie as the tile product reads them. Each version has a counter, to which every
// SM adds 1 in every launch, so it is never reset.
#pragma once
#include "roles.cuh"
#include "tile_product.cuh"

constexpr u32 TAG_BITS = 0xff;

DEV float untagged(u32 word) { return as_float(word & ~TAG_BITS); }

// One version of a buffer: BATCH rows of B::STRIDE values.
template <class B, class K> struct Channel {
  static constexpr int PACKED_ROW_BYTES = B::STRIDE * 2;
  u64 scratch;
  int version;
  u32 tag;

  DEV Channel(const Consumer<K>& c, int version)
      : scratch(c.args.scratch), version(version), tag((c.first_tag() + version) & TAG_BITS) {}

  DEV void publish(int row, int column, float value) const {
    if constexpr (B::PACKED > 0) store(packed(row) + packed_offset(column), narrow<typename K::Type>(value));
    if constexpr (B::WORDS > 0) store_relaxed(address(row, column), (as_bits(value) & ~TAG_BITS) | tag);
  }

  // ---- tagged words ----

  DEV u64 address(int row, int column) const { return scratch + B::WORDS + (u32)(row * B::STRIDE + column) * 4; }
  DEV u32 peek(int row, int column) const { return load_relaxed(address(row, column)); }

  // Reads N words, or N runs of four, from `where(i)` until all have arrived.
  template <class Word, int N, class Where> DEV void await(Consumer<K>& c, Word (&words)[N], Where where) const {
#pragma unroll
    for (int i = 0; i < N; i++) read(words[i], where(i));
    c.dog.wait(B::SITE, [&] {
      bool all = true;
#pragma unroll
      for (int i = 0; i < N; i++) all &= holds(words[i]);
      if (all) return true;
#pragma unroll
      for (int i = 0; i < N; i++)
        if (!holds(words[i])) read(words[i], where(i));
      return false;
    });
  }

  // All consumer warps call this, and one waits for one word: a sign that the rest will not be long.
  DEV void watch(Consumer<K>& c, int column) const {
    if (c.warp == 0) c.dog.wait(B::SITE, [&] { return holds(peek(0, column)); });
    c.sync();
  }

  // The value of a word that was peeked at earlier, and had most likely arrived by then.
  DEV float settle(Consumer<K>& c, u32 word, int row, int column) const {
    if (__builtin_expect(!holds(word), false)) c.dog.wait(B::SITE, [&] { return holds(word = peek(row, column)); });
    return untagged(word);
  }

  // ---- packed values; all consumer warps call these ----

  DEV u64 packed(int row) const { return scratch + B::PACKED + (u32)(row * PACKED_ROW_BYTES); }

  // The last warp bears the fence, since the first is about to poll.
  DEV void announce(Consumer<K>& c) const {
    c.sync();
    if (c.tid == c.THREADS - 1) add_releasing(counter(), 1);
  }

  DEV void await_count(Consumer<K>& c) const {
    u32 goal = (c.number() + 1) * K::SMS;
    if (c.tid == 0) c.dog.wait(B::SITE, [&] { return load_acquiring(counter()) == goal; });
    c.sync();
  }

 private:
  DEV u64 counter() const { return scratch + B::COUNTERS + version * 4; }
  DEV bool holds(u32 word) const { return !((word ^ tag) & TAG_BITS); }
  DEV bool holds(uint4 v) const { return !(((v.x ^ tag) | (v.y ^ tag) | (v.z ^ tag) | (v.w ^ tag)) & TAG_BITS); }
  static DEV void read(u32& word, u64 from) { word = load_relaxed(from); }
  static DEV void read(uint4& words, u64 from) { words = load_relaxed_4(from); }
};
