// Turns set bits into a list, in order. Each block takes a stretch of words. A first launch counts
// the bits of each stretch, and a second lists them.
//
// A `Source` has `word`, which reads a word, `list`, which stores the entry for one bit, and `end`,
// which is given the total count.
#include "templates/lanes.cuh"

template <class Source>
struct ListBits {
  struct Layout {
    int64 is_counted, words, stretch;
    Source source;
  };

  static DEVICE void run(const Layout& layout, char* out, char* counts, const char* bits) {
    uint32* of_block = reinterpret_cast<uint32*>(counts);
    const uint32 start = blockIdx.x * layout.stretch,
                 end = min(start + layout.stretch, layout.words);
    uint32 own = 0;
    if (!layout.is_counted) {
#pragma unroll 4
      for (uint32 index = start + threadIdx.x; index < end; index += BLOCK_THREADS) {
        own += __popc(layout.source.word(bits, index));
      }
      const uint32 total = scan_block(own).total;
      if (threadIdx.x == 0) of_block[blockIdx.x] = total;
      return;
    }

    for (uint32 block = threadIdx.x; block < blockIdx.x; block += BLOCK_THREADS) {
      own += of_block[block];
    }
    uint32 listed = scan_block(own).total;
    const uint32 last = listed + of_block[blockIdx.x];
    for (uint32 index = start + threadIdx.x; listed < last; index += BLOCK_THREADS) {
      uint32 word = index < end ? layout.source.word(bits, index) : 0;
      const Scan scan = scan_block(__popc(word));
      for (uint32 at = listed + scan.before; word; word &= word - 1, ++at) {
        layout.source.list(out, at, index, __ffs(word) - 1);
      }
      listed += scan.total;
    }
    if (blockIdx.x == gridDim.x - 1 && threadIdx.x == 0) layout.source.end(out, last);
  }
};
