// The global norm and clipping by it. One launch takes up to MOST contiguous arrays of one dtype,
// whose addresses are among its parameters.
#include "norms.cu"
#include "runtime/ids.cuh"

constexpr int PIECE = 8192;                  // elements per block
constexpr int EACH = PIECE / BLOCK_THREADS;  // elements per thread

// The part of one array that a block takes.
struct Piece {
  int array;
  int64 first;  // the index in the array of the piece's first element
  int64 left;   // the number of elements from `first` to the array's end

  // Finds a piece by its number. The arrays are numbered as if they lay one after another, each
  // starting at a multiple of PIECE, and `layout.ends` says where each one ends.
  template <class Layout>
  static DEVICE Piece of(const Layout& layout, int64 number) {
    const int64 start = number * PIECE;
    int low = 0, high = layout.count - 1;
    while (low < high) {
      const int middle = (low + high) / 2;
      if (layout.ends[middle] > start) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    const int64 before = low ? (layout.ends[low - 1] + PIECE - 1) / PIECE * PIECE : 0;
    return {low, start - before, layout.ends[low] - start};
  }

  // The index in the piece of the thread's element k. It is where a load of WIDTH elements would
  // find it, even in a misaligned array, so that alignment doesn't change the order of a sum.
  template <int WIDTH>
  static DEVICE int position(int k) {
    return (k / WIDTH * BLOCK_THREADS + threadIdx.x) * WIDTH + k % WIDTH;
  }

  template <class T, int WIDTH>
  DEVICE Pack<T, EACH> read(int64 array_address) const {
    const char* start = reinterpret_cast<char*>(array_address) + first * sizeof(T);
    const auto at = [&](int k) { return start + position<WIDTH>(k) * sizeof(T); };
    if (left >= PIECE && array_address % 16 == 0) {
      return bit_cast<Pack<T, EACH>>(
          generate<EACH / WIDTH>([&](int k) { return load<Pack<T, WIDTH>>(at(k * WIDTH)); }));
    }
    return generate<EACH>([&](int k) { return load<T>(at(k), position<WIDTH>(k) < left); });
  }

  template <int WIDTH, class T>
  DEVICE void write(int64 array_address, const Pack<T, EACH>& values) const {
    char* start = reinterpret_cast<char*>(array_address) + first * sizeof(T);
    const auto at = [&](int k) { return start + position<WIDTH>(k) * sizeof(T); };
    if (left >= PIECE && array_address % 16 == 0) {
      const auto packs = bit_cast<Pack<Pack<T, WIDTH>, EACH / WIDTH>>(values);
#pragma unroll
      for (int k = 0; k < EACH / WIDTH; ++k) store(at(k * WIDTH), packs.at[k]);
      return;
    }
#pragma unroll
    for (int k = 0; k < EACH; ++k) {
      if (position<WIDTH>(k) < left) store(at(k), values.at[k]);
    }
  }
};

// Writes the Squares of each piece. A piece of a sparse gradient's ids gives 0 if the ids strictly
// rise, apart from any padding at the end. Otherwise it gives NaN, which makes the norm NaN.
template <class T, class Real, class Id, int MOST>
struct PieceSquares {
  struct Layout {
    int64 count, ends[MOST], addresses[MOST];
    int64 first_ids;  // the arrays from this index on are the ids of sparse gradients
  };

  static DEVICE bool has_wrong_id(const Piece& piece, int64 address) {
    const char* ids = reinterpret_cast<char*>(address) + piece.first * sizeof(Id);
    bool is_wrong = false;
#pragma unroll 8
    for (int k = threadIdx.x; k < PIECE; k += BLOCK_THREADS) {
      const bool has_next = k + 1 < piece.left;
      const Id id = load<Id>(ids + k * sizeof(Id), has_next);
      const Id next = load<Id>(ids + (k + 1) * sizeof(Id), has_next);
      const bool is_padding = (int64(id) == NO_ROW) & (piece.first + k > 0);
      is_wrong |= has_next & (int64(next) != NO_ROW) & (is_padding | (id >= next));
    }
    return is_wrong;
  }

  static DEVICE void run(const Layout& layout, char* partials) {
    // Go backwards: the slow pieces of ids start first, and clipping finds its first pieces cached.
    const int64 number = gridDim.x - 1 - blockIdx.x;
    const Piece piece = Piece::of(layout, number);
    const int64 address = layout.addresses[piece.array];
    Squares<Real> squares{};
    if (piece.array < layout.first_ids) {
      squares = Squares<Real>::of(scaled<Real>(piece.read<T, 16 / sizeof(T)>(address)));
    } else if (has_wrong_id(piece, address)) {
      squares.total = not_a_number<Real>();
    }
    squares = add_across_x<BLOCK_THREADS>(squares);
    if (threadIdx.x == 0) store(partials + number * sizeof(squares), squares);
  }
};

template <class T, class Out, class Working, class Real, int MOST>
struct ClipPieces {
  static constexpr int WIDTH = 16 / sizeof(Out);

  struct Layout {
    int64 count, ends[MOST], addresses[MOST], outs[MOST];
    float64 limit, smallest_factor;
    const char* limit_on_gpu;  // unless null, the address of a float64 that replaces `limit`
  };

  static DEVICE void run(const Layout& layout, const char* norm_address) {
    const Piece piece = Piece::of(layout, blockIdx.x);
    const int64 address = layout.addresses[piece.array], out = layout.outs[piece.array];
    const float64 norm = convert<float64>(load<Real>(norm_address));
    const float64 given = layout.limit_on_gpu ? load<float64>(layout.limit_on_gpu) : layout.limit;
    const float64 limit = convert<float64>(convert<Real>(given));
    float64 first = 1, second = 1;
    if (!isfinite(norm) || !(given >= 0)) {
      first = not_a_number<float64>();
    } else if (norm > limit) {
      first = limit / norm;
      if (first < layout.smallest_factor) first = second = sqrt(limit) / sqrt(norm);
    } else if (address == out) {
      return;
    }
    const auto x = piece.read<T, WIDTH>(address);
    piece.write<WIDTH>(out, generate<EACH>([&](int k) {
                         return convert<Out>(convert<Working>(x.at[k]) * convert<Working>(first) *
                                             convert<Working>(second));
                       }));
  }
};
