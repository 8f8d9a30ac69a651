// How values pass from SM to SM. B, the generated struct of one buffer, says which of four forms its readers need.
//
// Tagged words are their own flag: one trip through L2 and no fence. A word is a float32 whose low 8 bits are
// replaced by a tag that counts launches and layers. Tags wrap, which is safe because every word of a buffer is
// written once for each version, in idle rows too, and the check pass proves that no word is written again before
// its readers are done.
//
// Packed values are 16 bits wide and lie as the tile product reads them. Each version has a counter, to which every
// SM adds 1 in every launch, so it is never reset. Fragments are the same values behind the same counter, and
// lie as a warpgroup's product reads them.
//
// Halves are bf16 values that lie likewise, and are their own flag too. Each is scaled up so far that the top bit of its
// exponent is always set, and a one-bit tag takes that bit's place. One bit tells a version only from the one before, so
// the check pass proves that a reader has seen that one, or that it is from an earlier launch. For the second to hold of
// the version that the last layer writes, it has a place of its own.
#pragma once
#include "sync/roles.cuh"
#include "product/tile_product.cuh"

constexpr u32 TAG_BITS = 0xff;
constexpr u32 HALF_TAG = 0x4000, HALF_TAGS = HALF_TAG * 0x10001;

// Exact for 0, for what is not finite, and from 2^-53 up to 2^64. Less is off by up to 2^-62, and more becomes infinite.
DEV u32 to_half(float value) {
  u32 bits = narrow<Bf16>(value * 0x1p64f);
  return bits & HALF_TAG ? bits : HALF_TAG;
}

// Times 2^-64, less 2^-63.
DEV u32 from_halves(u32 pair) { return Bf16::fma(pair | HALF_TAGS, 0x1f801f80, 0xa000a000); }

DEV float untagged(u32 word) { return as_float(word & ~TAG_BITS); }

// One version of a buffer: BATCH rows of B::STRIDE values.
template <class B, class K> struct Channel {
  u64 scratch;
  int version;
  u32 tag;

  DEV Channel(const Consumer<K>& c, int version)
      : scratch(c.args.scratch), version(version), tag((c.first_tag() + version) & TAG_BITS) {}

  // Where a byte of a row of 16-bit values lies. It adds up over quads of rows and over multiples of 64 bytes. For a product
  // that takes rows in octets, a unit's lie together in the order of its lanes, so a load or a copy is one run of bytes.
  static DEV constexpr u32 place(u32 row, u32 byte) {
    if constexpr (requires { B::OCTETS; })
      return (byte / UNIT_BYTES * B::OCTETS + row / OCTET_ROWS) * OCTET_BYTES + byte / 64 % 2 * 512 + row % 4 * 128 + row / 4 % 2 * 64 + byte % 64;
    else return row * B::STRIDE * 2 + byte;
  }

  DEV void publish(int row, int column, float value) const {
    if constexpr (B::PACKED > 0) store(packed(row, packed_offset(column)), narrow<typename K::Type>(value));
    if constexpr (requires { B::FRAGMENTS; }) store(fragment(row, column), narrow<typename K::Type>(value));
    if constexpr (requires { B::HALVES; }) store_half_relaxed(half(row, packed_offset(column)), to_half(value) ^ half_flips());
    if constexpr (B::WORDS > 0) store_relaxed(address(row, column), (as_bits(value) & ~TAG_BITS) | tag);
  }

  // ---- tagged words ----

  DEV u64 address(int row, int column) const { return scratch + B::WORDS + (u32)(row * B::STRIDE + column) * 4; }
  DEV u32 peek(int row, int column) const { return load_relaxed(address(row, column)); }

  // Four neighbouring values at once, in a buffer that has no other form.
  DEV void publish(int row, int column, float x, float y, float z, float w) const {
    auto word = [&](float value) { return (as_bits(value) & ~TAG_BITS) | tag; };
    store_relaxed_4(address(row, column), {word(x), word(y), word(z), word(w)});
  }

  // Reads N words, or N runs of four, from `where(i)` until all have arrived.
  template <class Word, int N, class Where> DEV void await(Consumer<K>& c, Word (&words)[N], Where where) const {
#pragma unroll
    for (int i = 0; i < N; i++) read(words[i], where(i));
    await_rest(c, words, where);
  }

  // The same for words that have been read once.
  template <class Word, int N, class Where> DEV void await_rest(Consumer<K>& c, Word (&words)[N], Where where) const {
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

  // ---- halves ----

  DEV u64 half(int row, u32 byte) const { return scratch + (version < B::HALF_VERSIONS ? B::HALVES : B::LAST_HALVES) + place(row, byte); }

  // Reads N runs of eight halves from `where(i)` until all have arrived, and leaves their values.
  template <int N, class Where> DEV void await_halves(Consumer<K>& c, uint4 (&words)[N], Where where) const {
    constexpr int GROUPS = least(N, 4);  // that are read again as a whole, so that few predicates are needed
    u32 flips = half_flips(), arrived[GROUPS] = {};
    c.dog.wait(B::SITE, [&] {
#pragma unroll
      for (int i = 0; i < N; i++)
        if (arrived[i * GROUPS / N] != HALF_TAGS) read(words[i], where(i));
      u32 all = HALF_TAGS;
#pragma unroll
      for (u32& group : arrived) group = HALF_TAGS;
#pragma unroll
      for (int i = 0; i < N; i++) arrived[i * GROUPS / N] &= (words[i].x ^ flips) & (words[i].y ^ flips) & (words[i].z ^ flips) & (words[i].w ^ flips);
#pragma unroll
      for (u32 group : arrived) all &= group;
      return all == HALF_TAGS;
    });
#pragma unroll
    for (uint4& v : words) v = {from_halves(v.x), from_halves(v.y), from_halves(v.z), from_halves(v.w)};
  }

  DEV void watch_half(Consumer<K>& c, int column) const {
    if (c.warp == 0) c.dog.wait(B::SITE, [&] { return (load_relaxed(half(0, column / 2 * 4)) ^ half_flips()) & HALF_TAG; });
    c.sync();
  }

  // ---- packed values; all consumer warps call these ----

  DEV u64 packed(int row, u32 byte) const { return scratch + B::PACKED + place(row, byte); }

  // Of each 16 rows, the fragments that one warpgroup multiplies follow each other, each in the order of its lanes.
  DEV u64 fragment(u32 row, u32 column) const {
    constexpr u32 UNITS = B::STRIDE / UNIT_COLUMNS;
    u32 unit = column / UNIT_COLUMNS, place = row / FRAGMENT_ROWS * UNITS + unit % WARPGROUPS * ceil_div(UNITS, WARPGROUPS) + unit / WARPGROUPS;
    u32 operand = place * UNIT_FRAGMENTS + column / FRAGMENT_COLUMNS % UNIT_FRAGMENTS;
    u32 lane = row % 8 * 4 + column / 2 % 4, word = column / 8 % 2 * 2 + row / 8 % 2;
    return scratch + B::FRAGMENTS + ((operand * LANES + lane) * 16 + word * 4 + column % 2 * 2);
  }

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
  // The tag alternates from each version in a place to the next, and starts as 1 since the scratch starts as 0.
  // `tag` has the parity of the launch's number plus the version plus 1.
  DEV u32 half_flips() const {
    u32 count = version >= B::HALF_VERSIONS ? tag - version : B::HALF_VERSIONS % 2 ? tag : version + 1;
    return count % 2 ? 0 : HALF_TAGS;
  }

  DEV u64 counter() const { return scratch + B::COUNTERS + version * 4; }
  DEV bool holds(u32 word) const { return !((word ^ tag) & TAG_BITS); }
  DEV bool holds(uint4 v) const { return !(((v.x ^ tag) | (v.y ^ tag) | (v.z ^ tag) | (v.w ^ tag)) & TAG_BITS); }
  static DEV void read(u32& word, u64 from) { word = load_relaxed(from); }
  static DEV void read(uint4& words, u64 from) { words = load_relaxed_4(from); }
};
