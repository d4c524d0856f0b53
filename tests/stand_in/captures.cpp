// Graph captures: only their state, and the calls that are forbidden during one.
#include "gate.hpp"

namespace stand_in {
namespace {

thread_local CaptureMode mode_of_thread = CaptureMode::global;

void forbid_where(auto conflicts, Result error) {
  bool is_forbidden = false;
  for (const StreamPtr& stream : driver->capturing_streams)
    if (conflicts(*stream)) stream->capture->is_valid = false, is_forbidden = true;
  require(!is_forbidden, error);
}

// Work on the legacy stream would wait for a blocking stream, and so become part of its capture.
bool would_join(const Stream& stream, const Stream& capturing) {
  return stream.kind == Stream::Kind::legacy && capturing.context == stream.context &&
         capturing.kind == Stream::Kind::blocking;
}

void cuStreamBeginCapture(Stream* handle, CaptureMode mode) {
  StreamPtr stream = stream_for(handle);
  require(mode <= CaptureMode::relaxed);
  require(stream->kind != Stream::Kind::legacy, STREAM_CAPTURE_UNSUPPORTED);
  require(!stream->capture, ILLEGAL_STATE);
  stream->capture = std::make_shared<Capture>(Capture{mode});
  driver->capturing_streams.push_back(stream);
}

void cuStreamEndCapture(Stream* handle, void** graph) {
  StreamPtr stream = stream_for(handle);
  require(bool(stream->capture), ILLEGAL_STATE);
  if (graph) *graph = nullptr;
  std::erase(driver->capturing_streams, stream);
  require(std::exchange(stream->capture, {})->is_valid, STREAM_CAPTURE_INVALIDATED);
}

void cuStreamIsCapturing(Stream* handle, int* status) {
  enum { kNone, kActive, kInvalidated };
  StreamPtr stream = stream_for(handle);
  for (const StreamPtr& other : driver->capturing_streams)
    require(!would_join(*stream, *other), STREAM_CAPTURE_IMPLICIT);  // it stays valid
  required(status) = !stream->capture ? kNone : stream->capture->is_valid ? kActive : kInvalidated;
}

void cuThreadExchangeStreamCaptureMode(CaptureMode* mode) {
  require(required(mode) <= CaptureMode::relaxed);
  std::swap(*mode, mode_of_thread);
}

const Offers capture_offers = {
    OFFER(cuStreamBeginCapture, 10010),
    OFFER(cuStreamEndCapture, 10000),
    OFFER(cuStreamIsCapturing, 10000),
    OFFER(cuThreadExchangeStreamCaptureMode, 10010),
};

}  // namespace

// If there is a capture, fails the call and invalidates the capture.
void forbid(Capture* capture, Result error) {
  if (capture) capture->is_valid = false;
  require(!capture, error);
}

void forbid_during_captures(const Context& context) {
  auto is_in_it = [&](const Stream& stream) { return stream.context == &context; };
  forbid_where(is_in_it, STREAM_CAPTURE_UNSUPPORTED);
}

void check_implicit_order(const Stream& stream) {
  auto is_joined = [&](const Stream& capturing) { return would_join(stream, capturing); };
  forbid_where(is_joined, STREAM_CAPTURE_IMPLICIT);
}

// For the calls that the driver calls "potentially unsafe", which the capture modes regulate.
void check_unsafe_call() {
  auto is_endangered = [](const Stream& stream) {
    const Capture& capture = *stream.capture;
    if (capture.thread == std::this_thread::get_id()) return capture.mode != CaptureMode::relaxed;
    return capture.mode == CaptureMode::global && mode_of_thread == CaptureMode::global;
  };
  if (mode_of_thread != CaptureMode::relaxed)
    forbid_where(is_endangered, STREAM_CAPTURE_UNSUPPORTED);
}

}  // namespace stand_in
