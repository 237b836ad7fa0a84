// Lets the tasks of one launch wait for earlier ones, which saves a launch for each phase of a job.
//
// Blocks take tasks in order, and a task waits only for earlier ones. Running blocks have already
// taken all of those, so nothing hangs even if the card has no room for the whole grid.
#include "runtime/numbers.cuh"

// A Tasks lies in global memory and must be zeroed first. All of a block's threads make each call.
struct Tasks {
  uint32 taken, finished;

  // Returns the number of the block's next task.
  DEVICE uint32 take() { return shared_out(is_leader() ? atomicAdd(&taken, 1) : 0); }

  // Waits until `count` tasks have finished. What they wrote can then be read.
  DEVICE void wait_for(uint32 count) const {
    while (is_leader() && count_finished() < count) continue;
    __syncthreads();
  }

  DEVICE void finish() {
    __syncthreads();
    if (is_leader()) add_finished();
  }

  // Quicker than finish() and then take(), as the two trips to memory overlap.
  DEVICE uint32 finish_and_take() {
    __syncthreads();
    uint32 next = 0;
    if (is_leader()) {
      next = atomicAdd(&taken, 1);
      add_finished();
    }
    return shared_out(next);
  }

 private:
  static DEVICE bool is_leader() { return threadIdx.x == 0 && threadIdx.y == 0; }

  static DEVICE uint32 shared_out(uint32 number) {
    __shared__ uint32 of_leader;
    if (is_leader()) of_leader = number;
    __syncthreads();
    return of_leader;
  }

#if __CUDA_ARCH__ >= 700  // older cards have only the slower, full fence
  DEVICE void add_finished() {
    asm volatile("red.release.gpu.add.u32 [%0], 1;" ::"l"(&finished) : "memory");
  }

  DEVICE uint32 count_finished() const {
    uint32 count;
    asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(count) : "l"(&finished) : "memory");
    return count;
  }
#else
  DEVICE void add_finished() {
    __threadfence();
    atomicAdd(&finished, 1);
  }

  DEVICE uint32 count_finished() const {
    const uint32 count = *static_cast<const volatile uint32*>(&finished);
    __threadfence();
    return count;
  }
#endif
};
