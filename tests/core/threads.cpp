// The real loop, host worker, copier and several callers on their own threads, against the mock driver, for the
// sanitizers.
#include <poll.h>

#include <random>

#include "loop.h"
#include "simulator.h"

using namespace omni;

int main(int, char** argv) {
  EngineLimits limits;
  limits.slots = 3;
  limits.waiting = 1;
  limits.page_size = 4;
  limits.table_width = limits.thinker_pages = limits.talker_pages = 16;
  limits.lone_chunk = limits.shared_chunk = 8;
  limits.packet_frames = 2;
  limits.vocode_frames = 8;
  limits.codebooks = limits.frame_samples = 1;
  limits.sample_rate = 12;

  // No graph writes results, so every token and code is this one.
  std::vector<int32_t> plan(limits.plan_words()), results(limits.result_words(), 5);
  std::vector<std::vector<int32_t>> pinned(2 * kHostBufferCount, std::vector<int32_t>(plan.size() + results.size()));
  auto address = [](std::vector<int32_t>& words) { return reinterpret_cast<uintptr_t>(words.data()); };
  std::vector<HostBuffers> lanes;
  for (uintptr_t lane = 0; lane < kHostBufferCount; ++lane)
    lanes.push_back({address(pinned[2 * lane]), address(pinned[2 * lane + 1]), lane + 1});
  std::vector<CapturedStep> programs = {
      {{StepKind::Talk, 3}, 1}, {{StepKind::Score, kMaxChunks + 3}, 1}, {{StepKind::Vocode, 3, 0, 0, 2}, 1}};
  for (int parts = 1; parts < 8; ++parts)
    programs.push_back({{StepKind::Think, parts & 1 ? 3 : 0, parts & 2 ? 8 : 0, parts & 4 ? 8 : 0}, 1});
  const Executor device(limits, programs, nullptr, address(plan), address(results), lanes, Driver(argv[1], 0));

  StepLoop loop(limits);
  std::thread stepper([&] {
    loop.run(device);
    loop.abandon();
  });
  std::thread worker([&] {
    while (auto work = loop.await_host_work()) {
      if (work->step) loop.host_done(work->step->shape.kind == StepKind::Encode ? std::optional(1000) : std::nullopt);
    }
  });
  // Each model has a tensor of 3 rows, and the host tier grows a page at a time.
  constexpr size_t kRows = 3, kWidth = 8;
  const size_t pages = limits.thinker_pages + 1;
  std::vector<int32_t> thinker(kRows * pages * kWidth / 4), talker(thinker.size());
  std::vector<std::vector<int32_t>> host_pages(40, std::vector<int32_t>(2 * kRows * kWidth / 4));
  const Driver copy_driver(argv[1], 1);
  std::thread copier([&] {
    loop.copy_pages(PageCopier({{false, address(thinker), kRows, pages, kWidth, 0},
                                {true, address(talker), kRows, pages, kWidth, kRows * kWidth}},
                               copy_driver));
  });
  std::thread pinner([&] {
    for (auto page = host_pages.begin(); page != host_pages.end() && loop.await_host_shortage(); ++page) {
      copy_driver.pin(address(*page), 4 * page->size());
      loop.add_host_pages({address(*page)});
    }
  });
  std::atomic<uint64_t> ids = 0;
  std::atomic<int> whole = 0, failed = 0;
  auto call = [&](unsigned seed) {
    std::mt19937 random(seed);
    for (bool stopped = false; !stopped;) {
      RequestSpec spec = make_caller(++ids, std::vector<int32_t>(1 + random() % 30, 1 + random() % 8), 1, limits).spec;
      spec.priority = random() % 3 ? Priority::Realtime : Priority::Offline;
      spec.thinker.max_tokens = spec.talker.max_tokens = 20;
      spec.media_end = random() % 3;
      spec.scored = random() % 2;
      spec.feed = random() % 3 ? TextFeed::Through : TextFeed::Host;
      auto output = loop.submit(spec);
      if (!output) std::this_thread::sleep_for(std::chrono::microseconds(200));
      for (size_t tokens = 0, samples = 0; output;) {
        pollfd readable{output->descriptor(), POLLIN, 0};
        CHECK(poll(&readable, 1, 60'000) == 1);
        const OutputBatch outputs = output->take();
        tokens += outputs.tokens.size();
        for (auto& packet : outputs.packets) samples += packet.size();
        if (spec.feed == TextFeed::Host) loop.say(spec.id, outputs.tokens, outputs.text_ended);
        if (random() % 40 == 0) loop.cancel(spec.id);
        CHECK(loop.stats().free_slots <= limits.slots);
        if (!outputs.summary) continue;
        stopped = outputs.summary->ending == Ending::Failed;
        failed += stopped;
        if (outputs.summary->ending == Ending::AudioLength) {
          CHECK(tokens == 20 && samples == 20);
          if (++whole == 150) loop.stop();
        }
        break;
      }
    }
  };
  std::vector<std::thread> callers;
  for (unsigned seed = 0; seed < 5; ++seed) callers.emplace_back(call, seed);
  for (auto& caller : callers) caller.join();
  stepper.join();
  worker.join();
  copier.join();
  pinner.join();
  CHECK(failed == 5 && loop.stats().thinker_pages_held == 0 && loop.stats().free_slots == limits.slots);
  std::printf(R"({"whole": %d, "host_hit_tokens": %ld})", whole.load(), loop.stats().host_hit_tokens);
}
