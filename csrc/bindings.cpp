// runtime._core. The types that Python sees are declared in runtime/_core.pyi.
#include <pybind11/functional.h>
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "loop.h"

namespace py = pybind11;
using namespace omni;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

#define READ(Type, name) def_readonly(#name, &Type::name)
#define WRITE(Type, name) def_readwrite(#name, &Type::name)
#define ARRAY(Type, name) def_property_readonly(#name, [](const Type& self) { return as_array(self.name); })

namespace {

template <class T>
py::array_t<T> as_array(const std::vector<T>& values) {
  return py::array_t<T>(static_cast<py::ssize_t>(values.size()), values.data());
}

template <class T>
py::list as_arrays(const std::vector<std::vector<T>>& lists) {
  py::list arrays;
  for (const auto& values : lists) arrays.append(as_array(values));
  return arrays;
}

// A struct that Python builds from keyword arguments.
template <class T>
py::class_<T> record(py::module_& module, const char* name) {
  return py::class_<T>(module, name).def(py::init([](const py::kwargs& fields) {
    T value;
    py::object view = py::cast(&value, py::return_value_policy::reference);
    for (auto [field, setting] : fields) py::setattr(view, field, setting);
    return value;
  }));
}

void set_keys(Job& job, const py::bytes& joined) {
  const std::string_view bytes = joined;
  job.keys.resize(bytes.size() / sizeof(PageKey));
  std::copy_n(bytes.data(), job.keys.size() * sizeof(PageKey), reinterpret_cast<char*>(job.keys.data()));
}

}  // namespace

// clang-format off
PYBIND11_MODULE(_core, m) {
  m.attr("RUNS") = kRuns;
  m.attr("LANES") = kLanes;
  m.attr("TOP_SCORES") = kTopScores;
  m.attr("THINK_WORDS") = kThinkWords;

  py::enum_<Field>(m, "Field")
      .value("SLOT", kSlot).value("INDEX", kIndex).value("POSITION", kPosition).value("TABLE_ENTRY", kTableEntry)
      .value("PAGE", kPage).value("KEY", kKey).value("MAY_END", kMayEnd).value("TEXT", kText).value("COUNT", kCount)
      .value("PARITY", kParity).value("END", kFields);
  py::enum_<Kind>(m, "Kind")
      .value("THINK", Kind::Think).value("TALK", Kind::Talk).value("VOCODE", Kind::Vocode)
      .value("ENCODE", Kind::Encode).value("STAGE", Kind::Stage).value("SCORE", Kind::Score);
  py::enum_<Feed>(m, "Feed")
      .value("THROUGH", Feed::Through).value("THROUGH_SHORT", Feed::ThroughShort).value("HOST", Feed::Host);
  py::enum_<Ending>(m, "Ending")
      .value("STOP", Ending::Stop).value("LENGTH", Ending::Length).value("AUDIO_LENGTH", Ending::AudioLength)
      .value("SPEECH_CAP", Ending::SpeechCap).value("CANCELLED", Ending::Cancelled)
      .value("TIMED_OUT", Ending::TimedOut).value("FAILED", Ending::Failed);

  record<Limits>(m, "Limits")
      .WRITE(Limits, slots).WRITE(Limits, waiting).WRITE(Limits, page_size).WRITE(Limits, table_width)
      .WRITE(Limits, thinker_pages).WRITE(Limits, talker_pages).WRITE(Limits, lone_chunk).WRITE(Limits, shared_chunk)
      .WRITE(Limits, packet_frames).WRITE(Limits, vocode_frames).WRITE(Limits, codebooks).WRITE(Limits, frame_samples)
      .WRITE(Limits, trimmed_samples).WRITE(Limits, sample_rate).WRITE(Limits, codec_end).WRITE(Limits, text_end)
      .WRITE(Limits, text_pad).def_property_readonly("columns", &Limits::columns)
      .def_property_readonly("plan_words", &Limits::plan_words)
      .def_property_readonly("result_words", &Limits::result_words);
  record<Job>(m, "Job")
      .WRITE(Job, prompt_rows).def_property("keys", nullptr, &set_keys).WRITE(Job, first_position)
      .WRITE(Job, second_position).WRITE(Job, least_draws).WRITE(Job, most_draws);
  record<Order>(m, "Order")
      .WRITE(Order, id).WRITE(Order, seed).WRITE(Order, thinker).WRITE(Order, talker).WRITE(Order, media_begin)
      .WRITE(Order, media_end).WRITE(Order, end_tokens).WRITE(Order, feed).WRITE(Order, scored).WRITE(Order, live)
      .WRITE(Order, patient).WRITE(Order, capped).WRITE(Order, played).WRITE(Order, held).WRITE(Order, encode_only)
      .WRITE(Order, timeout);
  record<Shape>(m, "Shape")
      .WRITE(Shape, kind).WRITE(Shape, rows).WRITE(Shape, thinker_rows).WRITE(Shape, talker_rows).WRITE(Shape, frames);
  record<Program>(m, "Program").WRITE(Program, shape).WRITE(Program, graph);
  record<Lane>(m, "Lane").WRITE(Lane, plan).WRITE(Lane, results).WRITE(Lane, event);

  py::class_<Run>(m, "Run")
      .READ(Run, id).READ(Run, slot).READ(Run, start).READ(Run, rows)
      .ARRAY(Run, pages).ARRAY(Run, thinker_pages).ARRAY(Run, tokens).ARRAY(Run, codes);
  py::class_<Step>(m, "Step").READ(Step, shape).READ(Step, thinker_runs).READ(Step, talker_runs);
  py::class_<HostWork>(m, "HostWork").READ(HostWork, step).READ(HostWork, departed);
  py::class_<Moments>(m, "Moments")
      .READ(Moments, admitted).READ(Moments, encoded).READ(Moments, first_token).READ(Moments, last_token)
      .READ(Moments, first_frame).READ(Moments, first_audio);
  py::class_<Summary>(m, "Summary")
      .READ(Summary, ending).READ(Summary, moments).READ(Summary, cached_tokens).ARRAY(Summary, codes)
      .READ(Summary, finished).READ(Summary, dry_seconds);
  py::class_<News>(m, "News")
      .READ(News, tokens).READ(News, text_ended).READ(News, summary)
      .def_property_readonly("scores", [](const News& news) { return as_arrays(news.scores); })
      .def_property_readonly("packets", [](const News& news) { return as_arrays(news.packets); });
  py::class_<Census>(m, "Census")
      .READ(Census, running).READ(Census, waiting).READ(Census, paused).READ(Census, free_slots).READ(Census, pauses)
      .READ(Census, thinker_pages_held).READ(Census, thinker_pages_cached)
      .READ(Census, talker_pages_held).READ(Census, talker_pages_cached);

  py::class_<Output, std::shared_ptr<Output>>(m, "Output").def("fileno", &Output::descriptor).def("take", &Output::take);
  py::class_<Driver>(m, "Driver").def(py::init<std::string, Driver::Handle>())
      .def("ignore_other_threads_captures", &Driver::ignore_other_threads_captures);
  py::class_<Device>(m, "Device")
      .def(py::init<Limits, std::vector<Program>, std::function<void(Shape)>, uintptr_t, uintptr_t, std::vector<Lane>,
                    std::optional<Driver>>());
  py::class_<Loop>(m, "Loop")
      .def(py::init<Limits>()).def("submit", &Loop::submit).def("cancel", &Loop::cancel)
      .def("release", &Loop::release).def("stop_text", &Loop::stop_text).def("say", &Loop::say).def("census", &Loop::census)
      .def("await_host_work", &Loop::await_host_work, WithoutGil()).def("host_done", &Loop::host_done)
      .def("run", &Loop::run, WithoutGil()).def("stop", &Loop::stop).def("abandon", &Loop::abandon);
}
