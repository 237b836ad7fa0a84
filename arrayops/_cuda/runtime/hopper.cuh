// Hopper's tensor cores and the copies that feed them. Only cards.py can compile this file.
#include "runtime/packs.cuh"

// A barrier in shared memory. It goes through phases. A phase ends when the set number of threads
// have arrived and all the bytes that they said to expect have been copied.
struct Barrier {
  uint32 address;

  DEVICE void set_up(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }

  DEVICE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  DEVICE void arrive_and_expect(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // Waits until `phase` has ended. Only its parity is tested, so the next must not have ended too.
  DEVICE void wait(uint32 phase) const {
    asm volatile(
        "{ .reg .pred ended;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra again; }" ::"r"(address),
        "r"(phase % 2)
        : "memory");
  }
};

// Call this after writing shared memory, barriers included, that copies or tensor cores will use.
DEVICE void publish_shared_writes() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Waits for the four warps that make a product together. Barrier 0 is that of __syncthreads.
DEVICE void sync_warp_group() {
  asm volatile("bar.sync %0, 128;" ::"r"(1 + threadIdx.x / 128) : "memory");
}

DEVICE void start_copy(uint32 shared, const char* global, int bytes, Barrier barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared),
      "l"(global), "r"(bytes), "r"(barrier.address)
      : "memory");
}

// Starts to copy 4 bytes for this thread alone. If `present` is 0, it reads none and writes zeros.
DEVICE void start_small_copy(uint32 shared, const char* global, uint32 present) {
  asm volatile(
      "{ .reg .pred absent; setp.eq.b32 absent, %2, 0;\n"
      "cp.async.ca.shared.global [%0], [%1], 4, absent; }" ::"r"(shared),
      "l"(global), "r"(present)
      : "memory");
}

DEVICE void end_batch_of_small_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the thread's last PENDING batches.
template <int PENDING>
DEVICE void wait_for_small_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// A thread's share of the 64 x 128 sums of a group of four warps, each of which has 16 rows.
// Lane 4g + t holds the sum for its warp's row g + 8i and column 8j + 2t + k at index 4j + 2i + k.
using Sums = Pack<float32, 64>;

// Rows of 128 bytes in shared memory, swizzled: 16-byte word w of row r lies at w ^ (r % 8).
struct Rows {
  uint32 word;  // the address of the first row, in 16-byte words

  static DEVICE Rows at(uint32 shared) { return {shared / 16 % (1 << 14)}; }
  DEVICE Rows operator+(int bytes) const { return {word + bytes / 16}; }

  DEVICE uint64 descriptor() const {
    constexpr uint64 SHUFFLED = 1ull << 62, WORDS_TO_EIGHT_ROWS = 64ull << 32;
    return SHUFFLED | WORDS_TO_EIGHT_ROWS | word;
  }
};

#define SUMS_4(k)                                                                 \
  "+f"(sums.at[k].value), "+f"(sums.at[k + 1].value), "+f"(sums.at[k + 2].value), \
      "+f"(sums.at[k + 3].value)
#define SUMS_16(k) SUMS_4(k), SUMS_4(k + 4), SUMS_4(k + 8), SUMS_4(k + 12)
#define ALL_SUMS SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48)

// Call this before a warp group's first product, and again after any other use of its sums.
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Starts multiplying 64 rows of `a` by 128 rows of `b`, over 16 float16 terms. The products are
// added to `sums` if `adds` is true, and otherwise replace them.
DEVICE void start_product(Sums& sums, Rows a, Rows b, bool adds) {
  asm volatile(
      "{ .reg .pred adds; setp.ne.b32 adds, %66, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
      "}, %64, %65, adds, 1, 1, 0, 0; }"
      : ALL_SUMS
      : "l"(a.descriptor()), "l"(b.descriptor()), "r"(int(adds))
      : "memory");
}

DEVICE void end_batch_of_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the last PENDING batches of products. `sums` is an operand so that the compiler
// can't read it before the wait.
template <int PENDING>
DEVICE void wait_for_products(Sums& sums) {
  asm volatile("wgmma.wait_group.sync.aligned %64;" : ALL_SUMS : "n"(PENDING) : "memory");
}
