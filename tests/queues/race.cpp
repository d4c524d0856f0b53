// Threads use every operation of one ring at once, for ThreadSanitizer to watch. It cannot see
// across processes, so they share one mapping.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "channels/channel.hpp"

using namespace peerlane::queue;

constexpr int kSenders = 3, kMessages = 8000;

void require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "%s\n", what);
  std::_Exit(1);
}

template <class Call>
auto patiently(Call call) {
  for (;;) try {
      return call();
    } catch (Busy&) {
    }
}

template <class Attempt>
void until(EventCount& event_count, Attempt attempt) {
  while (!attempt()) {
    uint32_t epoch = event_count.arm();
    if (attempt()) return;
    event_count.sleep(epoch, std::chrono::hours(1));
  }
}

void send(Channel& channel, char sender) {
  Ring& ring = channel.ring();
  for (int number = 0; number < kMessages; ++number) {
    std::vector<char> bytes(1 + number * 37 % 9000, sender);
    std::vector<uint32_t> blocks;
    RawRef raw_ref{};
    if (number % 4 == 0) {
      raw_ref =
          patiently([&] { return channel.shared_heap().allocate(1, 5000 + number % 3 * 4096); });
      std::memset(reinterpret_cast<void*>(raw_ref.address), sender, raw_ref.size);
      blocks.push_back(raw_ref.block);
    }
    Envelope envelope{uint32_t(bytes.size()), uint32_t(blocks.size()), bytes.size()};
    until(ring.header().room, [&] {
      for (;;) {
        auto [sent, refusal] = ring.put(envelope, bytes.data(), blocks, 1);
        if (refusal == Refusal::resize_ring) patiently([&] { ring.resize(envelope.length()); });
        if (sent || refusal == Refusal::full) return sent == 1;
      }
    });
    if (raw_ref.hold) patiently([&] { channel.shared_heap().release(raw_ref.hold); });
  }
}

void receive(Channel& channel, Reader& reader) {
  for (Refusal refusal{}; refusal != Refusal::shut_down;) {
    Delivery taken;
    until(channel.ring().header().messages, [&] {
      do refusal = channel.ring().take(reader, 1, 1, taken);
      while (refusal == Refusal::busy);
      return refusal == Refusal::shut_down || !taken.envelopes.empty();
    });
    require(taken.bytes.empty() || taken.bytes.front() == taken.bytes.back(), "a torn message");
    for (RawRef& raw_ref : taken.raw_refs) {
      auto* block = reinterpret_cast<char*>(raw_ref.address);
      require(block[0] == taken.bytes[0] && block[raw_ref.size - 1] == block[0], "a reused block");
      patiently([&] { channel.shared_heap().release(raw_ref.hold); });
    }
  }
}

void run(Policy policy, uint32_t readers) {
  int fd = memfd_create("race", 0);
  require(ftruncate(fd, Channel::kSpan) == 0, "no file");
  Channel channel(fd, 0, {24, 1 << 30, policy, readers, readers > 1});
  Ring& ring = channel.ring();
  std::vector<std::jthread> receivers;
  for (Reader& reader : ring.readers())
    for (int i = 0; i < 2; ++i)
      receivers.emplace_back(receive, std::ref(channel), std::ref(reader));
  {
    std::jthread janitor([&](std::stop_token stop) {
      while (!stop.stop_requested()) {
        patiently([&] { ring.recover([](uint32_t) { return false; }); });
        patiently([&] { channel.shared_heap().trim(); });
        usleep(5000);
      }
    });
    std::vector<std::jthread> senders;
    for (char sender = 1; sender <= kSenders; ++sender)
      senders.emplace_back(send, std::ref(channel), sender);
  }
  patiently([&] { ring.shut_down(); });
  receivers.clear();
  for (Reader& reader : ring.readers())
    require(reader.count + ring.header().refused == kSenders * kMessages, "a wrong count");
  close(fd);
}

int main() {
  for (Policy policy : {Policy::block, Policy::drop_oldest, Policy::drop_new, Policy::grow})
    for (uint32_t readers : {1, 2}) run(policy, readers);
}
