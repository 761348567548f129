// Every instruction that C++ cannot express. The host-thread tests replace this file and run the others unchanged.
//
// kernels/persistent_mtp.py defines the sizes, then joins this folder's files in the order that it lists them.

#include <cooperative_groups.h>

#define DEVICE __device__ __forceinline__

// On sm_120 a copy to shared::cluster becomes a system call, for which the driver sets gigabytes aside. shared::cta
// needs CUDA 12.8, as every GPU after Hopper does.
#if __CUDA_ARCH__ >= 1000
#define BLOCK_SHARED "shared::cta"
#else
#define BLOCK_SHARED "shared::cluster"
#endif

extern __shared__ __align__(128) unsigned char dynamic_shared[];

DEVICE void* shared_memory() { return dynamic_shared; }

// Read afresh each time. Otherwise every phase's addresses are hoisted out of the loops, and fill the registers.
DEVICE unsigned thread() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// Both halves include a block barrier.
class GridBarrier {
 public:
  DEVICE void arrive() { token_ = cooperative_groups::this_grid().barrier_arrive(); }
  DEVICE void wait() { cooperative_groups::this_grid().barrier_wait(static_cast<Token&&>(token_)); }

 private:
  using Token = cooperative_groups::grid_group::arrival_token;
  Token token_{};
};

// Completes a phase when the expected threads have arrived and their copies have landed.
class CopyBarrier {
 public:
  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address(this)), "r"(arrivals) : "memory");
    if constexpr (kBulkCopies) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  // From sm_90: the copy engine. Weights leave L2 first, so that they do not push out the cache and the gains.
  DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address(this)), "r"(bytes) : "memory");
  }
  DEVICE void copy_bulk(void* to, const void* from, int bytes) {
    asm volatile(
        "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
        "  cp.async.bulk." BLOCK_SHARED
        ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
        "  [%0], [%1], %2, [%3], policy; }" ::"r"(address(to)),
        "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(address(this))
        : "memory");
  }

  // From sm_80: each thread copies, and arrives when its own copies have landed.
  DEVICE void copy_16_bytes(void* to, const void* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address(to)), "l"(__cvta_generic_to_global(from))
                 : "memory");
  }
  DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address(this)) : "memory");
  }

  DEVICE void wait(int parity) {
    for (unsigned done = 0; !done;) {
      asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                   : "=r"(done)
                   : "r"(address(this)), "r"(parity)
                   : "memory");
    }
  }

 private:
  static DEVICE unsigned address(const void* shared) { return __cvta_generic_to_shared(shared); }

  unsigned long long state_;
};

template <class Words, class Change>
DEVICE Words by_word(Words value, Change change) {
  unsigned words[sizeof value / 4];
  memcpy(words, &value, sizeof value);
#pragma unroll
  for (unsigned& word : words) word = change(word);
  memcpy(&value, words, sizeof value);
  return value;
}

template <class Words>
DEVICE Words shuffle(Words value, int from_lane) {
  return by_word(value, [=](unsigned word) { return __shfl_sync(~0u, word, from_lane); });
}

template <class Words>
DEVICE Words shuffle_xor(Words value, int bits) {
  return by_word(value, [=](unsigned word) { return __shfl_xor_sync(~0u, word, bits); });
}

DEVICE unsigned to_bfloat_pair(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// sums[16, 8] += a[16, 16] @ b[16, 8] in bfloat16, each spread over the warp as PTX lays out m16n8k16.
DEVICE void mma(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
