// The sampling of kernels/sampling.py, without penalties. Whoever computes a logit scores it; one warp picks the code.

DEVICE unsigned mixed(unsigned bits) {
  bits = (bits ^ bits >> 16) * 0x85EBCA6B;
  bits = (bits ^ bits >> 13) * 0xC2B2AE35;
  return bits ^ bits >> 16;
}

// `scores` is a stream's [2, kVocab].
DEVICE void score(float* scores, int id, float logit, Settings settings, unsigned salt) {
  const float temperature = settings.temperature;
  float plain = temperature > 0 ? logit / temperature : logit;
  // Anything that is not a number loses, so that the winner is always a valid id.
  plain = plain > -1e30f ? fminf(plain, 1e30f) : -1e30f;
  const unsigned key = mixed(settings.key + salt * 0x3C6EF372);
  const float uniform = ((mixed(mixed(id ^ key) + key) >> 9) + 0.5f) / 8388608;
  scores[id] = plain;
  scores[kVocab + id] = temperature > 0 ? plain - logf(-logf(uniform)) : plain;
}

// Holds the whole vocabulary in a warp's registers. Every lane takes the same branches, in every block.
class Sampler {
 public:
  DEVICE explicit Sampler(const float* scores) {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const int first = id_of(8 * pack);
      const bool inside = kVocab % 256 == 0 || first < kVocab;
      plain_[pack] = inside ? load_floats(scores + first) : floats_of([](int) { return kLowest; });
      noisy_[pack] = inside ? load_floats(scores + kVocab + first) : Floats{};
    }
  }

  DEVICE int operator()(Settings settings) const {
    const bool random = settings.temperature > 0, nucleus = random && settings.top_p < 1;
    float top = kLowest;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) top = fmaxf(top, plain(i));
    top = lane_max(top);

    // The noise spans less than 20, so nothing further below the top can win.
    float floor = top - fmaxf(32, fabsf(top) * 1e-6f), ceiling = top, middle = 0.5f * (floor + ceiling);
    for (bool searching = random && settings.top_k > 0; searching;) {
      const float count = __reduce_add_sync(~0u, int(sum_over(middle, [](float) { return 1.0f; })));
      if (count >= settings.top_k) {
        floor = middle;
      } else {
        ceiling = middle;
      }
      middle = 0.5f * (floor + ceiling);
      searching = count != settings.top_k && floor < middle && middle < ceiling;
    }

    // A winner with too much mass above it becomes the floor. The first mass is that of all the top k.
    Winner winner{};
    float limit = 0;
    for (bool first = true;; first = false) {
      if (nucleus) {
        const float mass = lane_sum(sum_over(floor, [&](float score) { return exp2f((score - top) * kLog2E); }));
        if (first) limit = settings.top_p * mass;
        if (!first && mass < limit) return winner.id;
      }
      winner = best_over(floor);
      if (!nucleus || winner.plain >= top) return winner.id;
      floor = winner.plain;
    }
  }

 private:
  static constexpr int kPacks = ceil_div(kVocab, 256), kHeld = 8 * kPacks;

  struct Winner {
    float noisy, plain;
    int id;
  };

  DEVICE int id_of(int i) const { return i / 8 * 256 + lane_ * 8 + i % 8; }
  DEVICE float plain(int i) const { return plain_[i / 8].at[i % 8]; }
  DEVICE float noisy(int i) const { return noisy_[i / 8].at[i % 8]; }

  // This lane's part. Four running sums, because a lone warp would wait on each addition to one.
  template <class Term>
  DEVICE float sum_over(float floor, Term term) const {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < kHeld; ++i) sums[i % 4] += plain(i) > floor ? term(plain(i)) : 0.0f;
    return sums[0] + sums[1] + (sums[2] + sums[3]);
  }

  DEVICE Winner best_over(float floor) const {
    Winner best{kLowest, kLowest, 0};
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (plain(i) > floor && noisy(i) > best.noisy) best = {noisy(i), plain(i), i};
    }
    best.id = id_of(best.id);
    return across_lanes<1, 32>(
        best, [](Winner a, Winner b) { return a.noisy > b.noisy || (a.noisy == b.noisy && a.id < b.id) ? a : b; });
  }

  const int lane_ = lane();
  Floats plain_[kPacks], noisy_[kPacks];
};
