// The steps of a stable radix sort. The entries are cut into parts, and a block does a step for one
// part. For each digit, all the parts are counted, and then all are moved.
#include "templates/lanes.cuh"

template <class Index>
struct Entry {
  Index key, position;
};

// A stretch of consecutive entries, which a block takes one tile at a time. Each warp takes
// consecutive entries of the tile, and each of its threads takes every 32nd of those, EACH in all.
template <int EACH>
struct Part {
  static constexpr int TILE = EACH * BLOCK_THREADS;

  struct Layout {
    int64 entries, parts, stretch;
  };

  Layout layout;
  uint32 number;

  DEVICE int64 begin() const { return number * layout.stretch; }
  DEVICE int64 end() const { return min(begin() + layout.stretch, layout.entries); }

  DEVICE int in_tile(int k) const { return (threadIdx.x / 32 * EACH + k) * 32 + threadIdx.x % 32; }

  // The number of entries in the tile that starts at `first`.
  DEVICE int filled(int64 first) const { return min(end() - first, int64(TILE)); }

  DEVICE bool has(int64 first, int k) const { return in_tile(k) < filled(first); }
};

DEVICE uint32 earlier_lanes() { return (1u << threadIdx.x % 32) - 1; }

// Besides handling its own entries, thread t keeps the counts for value t of the digit.
template <class Index, int EACH>
struct SortByDigit {
  static constexpr int VALUES = BLOCK_THREADS, WARPS = BLOCK_THREADS / 32, TILE = Part<EACH>::TILE;
  // Counts are also summed over bands of this many parts, so that `find_start` has few to add up.
  static constexpr int BAND = 16;
  using Entries = Pack<Entry<Index>, EACH>;

  Part<EACH> part;
  int shift, bits;
  Index *of_parts, *of_bands;  // counts of each digit value; `of_bands` must be zeroed first

  DEVICE uint32 digit_of(Index key) const { return uint32(key >> shift) & ((1u << bits) - 1); }

  DEVICE Entries read(const char* entries, int64 first) const {
    return generate<EACH>([&](int k) {
      return load<Entry<Index>>(entries + (first + part.in_tile(k)) * sizeof(Entry<Index>),
                                part.has(first, k));
    });
  }

  // Counts the part's digit values. `read_tile(first)` returns the thread's Entries of a tile.
  template <class F>
  DEVICE void count(F read_tile) const {
    __shared__ uint32 counts[VALUES];
    counts[threadIdx.x] = 0;
    __syncthreads();
    for (int64 first = part.begin(); first < part.end(); first += TILE) {
      const Entries own = read_tile(first);
#pragma unroll
      for (int k = 0; k < EACH; ++k) {
        if (part.has(first, k)) atomicAdd(counts + digit_of(own.at[k].key), 1);
      }
    }
    __syncthreads();
    const Index own = of_parts[part.number * VALUES + threadIdx.x] = counts[threadIdx.x];
    if (own) atomicAdd(of_bands + part.number / BAND * VALUES + threadIdx.x, own);
  }

  // Returns the sorted position of the part's first entry whose digit is threadIdx.x.
  DEVICE Index find_start() const {
    const uint32 own_band = part.number / BAND;
    const auto in_band = generate<BAND - 1>([&](int k) {
      const uint32 other = own_band * BAND + k;
      return other < part.number ? of_parts[other * VALUES + threadIdx.x] : 0;
    });
    Index total = 0, before = 0;
    for (uint32 first = 0; first * BAND < part.layout.parts; first += 8) {
      const auto counts = generate<8>([&](uint32 k) {
        const bool exists = (first + k) * BAND < uint32(part.layout.parts);
        return exists ? of_bands[(first + k) * VALUES + threadIdx.x] : 0;
      });
      total += sum(counts);
      before += sum(generate<8>([&](uint32 k) { return first + k < own_band ? counts.at[k] : 0; }));
    }
    return scan_block<Index>(total).before + before + sum(in_band);
  }

  // Returns, for each entry, how many earlier entries of the warp have the same digit. `counts`
  // gets the warp's total for each digit value.
  DEVICE Pack<uint32, EACH> rank_in_warp(const Entries& own, int64 first, uint32* counts) const {
    return generate<EACH>([&](int k) -> uint32 {
      const uint32 digit = digit_of(own.at[k].key);
      uint32 alike = __ballot_sync(~0u, part.has(first, k));
#pragma unroll
      for (int bit = 1; bit < VALUES; bit *= 2) {
        const uint32 with_bit = __ballot_sync(~0u, digit & bit);
        alike &= digit & bit ? with_bit : ~with_bit;
      }
      const uint32 held = counts[digit], earlier = __popc(alike & earlier_lanes());
      __syncwarp();
      if (part.has(first, k) && earlier == 0) counts[digit] = held + __popc(alike);
      __syncwarp();
      return held + earlier;
    });
  }

  // Moves the part's entries to their places in `to`. Each tile is first sorted in shared memory,
  // so that neighbouring threads write to neighbouring addresses.
  DEVICE void move(char* to, const char* from) const {
    __shared__ uint32 of_warps[WARPS][VALUES];
    __shared__ Index offsets[VALUES];  // by digit: index in `to` minus index in `ordered`
    __shared__ Word<Entry<Index>> ordered[TILE];
    uint32* of_warp = of_warps[threadIdx.x / 32];
    Entries own = read(from, part.begin());
    Index start = find_start();
    for (int64 first = part.begin(); first < part.end(); first += TILE) {
#pragma unroll
      for (int value = 0; value < VALUES; value += 32) of_warp[value + threadIdx.x % 32] = 0;
      __syncwarp();
      const auto ranks = rank_in_warp(own, first, of_warp);
      __syncthreads();
      const auto counts = generate<WARPS>([&](int warp) { return of_warps[warp][threadIdx.x]; });
      uint32 place = scan_block(sum(counts)).before;
      offsets[threadIdx.x] = start - place;
      start += sum(counts);
#pragma unroll
      for (int warp = 0; warp < WARPS; place += counts.at[warp++])
        of_warps[warp][threadIdx.x] = place;
      __syncthreads();
#pragma unroll
      for (int k = 0; k < EACH; ++k) {
        const uint32 at = of_warp[digit_of(own.at[k].key)] + ranks.at[k];
        if (part.has(first, k)) ordered[at] = bit_cast<Word<Entry<Index>>>(own.at[k]);
      }
      own = read(from, first + TILE);
      __syncthreads();
#pragma unroll 4
      for (int at = threadIdx.x; at < part.filled(first); at += BLOCK_THREADS) {
        const auto entry = bit_cast<Entry<Index>>(ordered[at]);
        store(to + Index(offsets[digit_of(entry.key)] + at) * sizeof(entry), entry);
      }
    }
  }
};
