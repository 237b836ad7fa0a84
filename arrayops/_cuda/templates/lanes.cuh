// Adding up a value across the lanes (threads) that share one piece of work.
// The number of lanes is a power of two, and every thread of the block must call.
#include "runtime/packs.cuh"

// Returns the value of the lane whose number differs from this one's in the given bits.
template <class T>
DEVICE T from_partner(T value, int bits) {
  const auto own = bit_cast<Pack<uint32, sizeof(T) / 4>>(value);
  return bit_cast<T>(
      generate<sizeof(T) / 4>([&](int k) { return __shfl_xor_sync(~0u, own.at[k], bits); }));
}

template <class T>
DEVICE T add_within_warp(T value, int lanes) {
  for (int bit = lanes / 2; bit > 0; bit /= 2) value = value + from_partner(value, bit);
  return value;
}

// LANES is blockDim.x, or 0 if that isn't known until the launch.
template <int LANES>
DEVICE int x_lanes() {
  return LANES ? LANES : blockDim.x;
}

// Adds across threadIdx.x, in a block of whole warps. Every lane gets the total.
template <int LANES, class T>
DEVICE T add_across_x(T value) {
  const int lanes = x_lanes<LANES>();
  value = add_within_warp(value, min(lanes, 32));
  if (lanes <= 32) return value;
  __shared__ T of_warp[BLOCK_THREADS / 32];
  const int warps = lanes / 32;
  T* row = of_warp + threadIdx.y * warps;
  if (threadIdx.x % 32 == 0) row[threadIdx.x / 32] = value;
  __syncthreads();
  value = row[threadIdx.x & (warps - 1)];
  __syncthreads();  // the caller may come round again
  return add_within_warp(value, warps);
}

// Whether `says_so` holds in any lane of the same add_across_x, or in some other threads nearby.
template <int LANES>
DEVICE bool any_across_x(bool says_so) {
  return x_lanes<LANES>() <= 32 ? __any_sync(~0u, says_so) : __syncthreads_or(says_so);
}

// Adds across threadIdx.y. Only lane 0 gets the totals.
template <class T, int N>
DEVICE Pack<T, N> add_across_y(Pack<T, N> values) {
  __shared__ T handed_down[N][BLOCK_THREADS];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  for (int half = blockDim.y / 2; half > 0; half /= 2) {
    if (half <= threadIdx.y && threadIdx.y < 2 * half) {
#pragma unroll
      for (int k = 0; k < N; ++k) handed_down[k][thread] = values.at[k];
    }
    __syncthreads();
    if (threadIdx.y < half) {
#pragma unroll
      for (int k = 0; k < N; ++k) {
        values.at[k] = values.at[k] + handed_down[k][thread + half * blockDim.x];
      }
    }
  }
  return values;
}

// Stores a row that has too few lanes (threadIdx.x) to fill a sector. A warp's rows follow each
// other in memory, so they are stored together. A row has `length` items, of which a lane holds
// every LANES-th. `rows_left` counts from the thread's own row, and may be 0 or less.
template <int LANES, class T, int N>
DEVICE void store_short_row(char* row, int length, int64 rows_left, const Pack<T, N>& items) {
  __shared__ Words<T> of_block[BLOCK_THREADS * N];
  const int thread = threadIdx.y * LANES + threadIdx.x, in_warp = thread % 32;
  const int rows_before = in_warp / LANES;
  Words<T>* of_warp = of_block + (thread - in_warp) * N;
#pragma unroll
  for (int k = 0; k < N; ++k) {
    const int item = threadIdx.x + k * LANES;
    if (item < length) of_warp[rows_before * length + item] = bit_cast<Words<T>>(items.at[k]);
  }
  __syncwarp();
  const int count = min(rows_left + rows_before, int64(32 / LANES)) * length;
  Words<T>* out = reinterpret_cast<Words<T>*>(row) + (in_warp - rows_before * length);
  asm volatile("" : "+l"(out));  // or else the compiler works it out again for each store
  __builtin_assume(__isGlobal(out));
#pragma unroll
  for (int k = 0; k < 32 * N; k += 32) {
    const Words<T> item = of_warp[in_warp + k];
    if (in_warp + k < count) out[k] = item;
  }
  __syncwarp();
}

// The sum over the warp's lanes up to and including this one.
template <class Count>
DEVICE Count scan_warp(Count through) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const Count earlier = __shfl_up_sync(~0u, through, distance);
    if (threadIdx.x % 32 >= distance) through += earlier;
  }
  return through;
}

template <class Count>
struct ScanOf {
  Count before, total;
};
using Scan = ScanOf<uint32>;

// Returns the sum over the earlier threads, and over all threads, of a 1-D block of BLOCK_THREADS.
template <class Count = uint32>
DEVICE ScanOf<Count> scan_block(decltype(ScanOf<Count>::total) own) {
  __shared__ Count of_warp[BLOCK_THREADS / 32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const Count through = scan_warp(own);
  if (lane == 31) of_warp[warp] = through;
  __syncthreads();
  ScanOf<Count> scan = {through - own, 0};
#pragma unroll
  for (int other = 0; other < BLOCK_THREADS / 32; ++other) {
    if (other < warp) scan.before += of_warp[other];
    scan.total += of_warp[other];
  }
  __syncthreads();  // the caller may come round again
  return scan;
}
