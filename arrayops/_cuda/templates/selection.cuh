// Finding the k-th largest of many entries. A block of whole warps does it together.
#include "templates/lanes.cuh"
#include "templates/ranking.cuh"

// A threshold, which admits the entries whose bits under `mask` are at least `bits`.
struct Cut {
  Ranked bits, mask;

  DEVICE Ranked masked(const Ranked& entry) const {
    return {entry.key & mask.key, entry.inverted_index & mask.inverted_index};
  }

  DEVICE bool admits(const Ranked& entry) const { return !(masked(entry) < bits); }
};

// Padded, or else the compiler reads it in one load that takes in a neighbouring variable.
struct alignas(16) Digit {
  uint32 value, count;
  uint32 rank;  // of the wanted entry, among the entries with this digit
};

// One warp finds the digit of the k-th largest entry, given how many entries have each digit.
DEVICE void find_digit(const uint32* counts, uint32 k, Digit& found) {
  const uint32 top = 255 - 8 * threadIdx.x;
  const auto own = generate<8>([&](int below) { return counts[top - below]; });
  uint32 above = scan_warp(sum(own)) - sum(own);
#pragma unroll
  for (int below = 0; below < 8; above += own.at[below++]) {
    if (above < k && k <= above + own.at[below]) found = {top - below, own.at[below], k - above};
  }
}

// Returns the Cut at the k-th largest of `count` entries, found a byte at a time from the top.
// `count` is at least k. `bytes` has a bit for each byte in which entries can differ, and bit 8 is
// the key's lowest byte. With STOPS_EARLY, the search ends as soon as the Cut admits exactly k
// entries.
template <bool STOPS_EARLY, class EntryAt>
DEVICE Cut kth_largest(int64 count, uint32 k, uint32 bytes, EntryAt entry_at) {
  constexpr int TOGETHER = 8;  // loads
  __shared__ uint32 counts[256];
  __shared__ Digit found;
  Cut cut{};
#pragma unroll 1
  for (int byte = 15; byte >= 0; --byte) {
    if (!(bytes >> byte & 1)) continue;
    const int shift = 8 * (byte % 8);
    for (int digit = threadIdx.x; digit < 256; digit += blockDim.x) counts[digit] = 0;
    __syncthreads();
    for (int64 first = threadIdx.x; first < count; first += TOGETHER * blockDim.x) {
      const auto is_present = [&](int n) { return first + n * blockDim.x < count; };
      const auto entries = generate<TOGETHER>(
          [&](int n) { return is_present(n) ? entry_at(first + n * blockDim.x) : Ranked{}; });
#pragma unroll
      for (int n = 0; n < TOGETHER; ++n) {
        const Ranked entry = entries.at[n], high = cut.masked(entry);
        if (is_present(n) && high.key == cut.bits.key &&
            high.inverted_index == cut.bits.inverted_index) {
          atomicAdd(&counts[(byte < 8 ? entry.inverted_index : entry.key) >> shift & 255], 1u);
        }
      }
    }
    __syncthreads();
    if (threadIdx.x < 32) find_digit(counts, k, found);
    __syncthreads();
    k = found.rank;
    const uint64 bits = uint64(found.value) << shift, mask = 255ull << shift;
    if (byte < 8) {
      cut.bits.inverted_index |= bits, cut.mask.inverted_index |= mask;
    } else {
      cut.bits.key |= bits, cut.mask.key |= mask;
    }
    if (STOPS_EARLY && found.count == k) break;
  }
  return cut;
}
