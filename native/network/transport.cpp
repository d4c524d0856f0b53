#include "network/transport.hpp"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>

#include "engine/engine.hpp"
#include "runtime/threads.hpp"

namespace peerlane::network {
namespace {

using namespace std::chrono_literals;

// NIXL has nothing to wait on, so the thread polls, and the more slowly the less happens.
constexpr Clock::duration kSpin = 300us, kShortestPause = 20us, kLongestPause = 4ms;
// The end of a connection shows only in sending.
constexpr Clock::duration kBeatWhileWaiting = 100ms;
constexpr Clock::duration kLinger = 200ms;  // of a remnant
constexpr size_t kMostChunksOut = 8;

std::string renamed(std::string metadata, const std::string& name, const std::string& alias) {
  size_t start = metadata.find(name);
  return start == std::string::npos ? metadata : metadata.replace(start, name.size(), alias);
}

bool holds(const Region& region, size_t offset, size_t size) {
  return size > 0 && offset <= region.size && size <= region.size - offset;
}

}  // namespace

Transport::Transport(Engine& engine, std::unique_ptr<Nixl> nixl, Seconds timeout, int wake_fd,
                     int news_fd)
    : engine_(engine),
      timeout_(std::chrono::duration_cast<Clock::duration>(std::min<Seconds>(timeout, 8760h))),
      wake_fd_(wake_fd),
      news_fd_(news_fd),
      nixl_(std::move(nixl)),
      thread_(start_thread("peerlane-network", [this] { serve(); })) {}

void Transport::close() {
  if (is_stopping_.exchange(true)) return;
  thread_.join();
  auto lock = take_turn();
  for (auto& [queue, client] : clients_) give_up(*queue, client, true);
  for (auto& [peer, link] : links_) break_off(peer, link);
  for (auto until = Clock::now() + 2 * kLinger; !remnants_.empty() && now_ < until;) {
    std::this_thread::sleep_for(1ms);
    now_ = Clock::now();
    nixl_->receive([](auto...) {});
    remnants_.remove_if([&](Remnant& each) { return !drain(each); });
  }
  // Destroying NIXL with a write under way would have UCX use freed memory. It is left instead, and
  // moves nothing without the thread.
  bool is_writing = !remnants_.empty();
  for (auto& [key, registration] : registrations_) registration->retire();
  clients_.clear(), links_.clear(), remnants_.clear(), registrations_.clear();
  if (is_writing) nixl_.release();
  nixl_.reset();
  retired_.reset();
}

// The mutex is not fair, and a thread that spins would take it again and again.
std::unique_lock<std::mutex> Transport::take_turn() {
  ++callers_;
  std::unique_lock lock(mutex_);
  --callers_;
  return lock;
}

// --- Memory ---

Region Transport::register_memory(Range memory, bool on_gpu, bool is_staging) {
  auto lock = take_turn();
  if (!nixl_) throw std::runtime_error("the network is closed");
  auto made = std::make_shared<Registration>(*nixl_, *retired_, memory, on_gpu);
  const Region& region = made->region();
  registrations_[region.key] = made;
  if (!on_gpu)
    keys_[first_addresses_[region.key] = is_staging ? memory.begin : region.address] = region.key;
  return region;
}

void Transport::deregister_memory(uint64_t key, bool is_in_doubt) {
  auto lock = take_turn();
  if (auto found = registrations_.extract(key)) found.mapped()->is_in_doubt |= is_in_doubt;
  if (auto first = first_addresses_.extract(key); first && keys_[first.mapped()] == key)
    keys_.erase(first.mapped());
}

bool Transport::is_registered(uint64_t key) {
  auto lock = take_turn();
  auto found = registrations_.find(key);
  return found != registrations_.end() && !found->second->is_retired();
}

std::pair<Transport::Registered, size_t> Transport::find(Address address, size_t size) const {
  auto after = keys_.upper_bound(address);
  if (after == keys_.begin()) return {};
  auto [first, key] = *std::prev(after);
  auto found = registrations_.find(key);
  if (found == registrations_.end() || found->second->is_retired()) return {};
  if (!holds(found->second->region(), address - first, size)) return {};
  return {found->second, address - first};
}

void Transport::open_window(uint64_t window, Region region) {
  Lock lock(news_mutex_);
  windows_[window] = std::make_shared<Region>(std::move(region));
}

void Transport::close_window(uint64_t window) {
  Lock lock(news_mutex_);
  windows_.erase(window);
}

// --- Links ---

void Transport::connect(const std::string& peer, const std::string& metadata) {
  auto lock = take_turn();
  if (!nixl_ || links_.contains(peer)) return;
  Link& link = links_[peer];
  link.alias = std::to_string(random_number());
  link.alias.resize(peer.size(), '-');
  if (!nixl_->load(renamed(metadata, peer, link.alias))) break_off(peer, link);
}

void Transport::forget(const std::string& peer) {
  auto lock = take_turn();
  if (auto link = links_.extract(peer)) break_off(peer, link.mapped());
  Lock news_lock(news_mutex_);
  broken_.erase(peer), heard_.erase(peer);
}

void Transport::send(const std::string& peer, std::string_view message) {
  auto lock = take_turn();
  if (Link* link = working_link(peer))
    tell(peer, *link, PacketWriter(Packet::message).append(message));
  eventfd_write(wake_fd_, 1);
}

Transport::Link* Transport::working_link(const std::string& peer) {
  auto found = links_.find(peer);
  return found == links_.end() || found->second.is_broken ? nullptr : &found->second;
}

void Transport::tell(const std::string& peer, Link& link, std::string_view packet) {
  if (!link.is_broken && !nixl_->send(link.alias, packet)) break_off(peer, link);
}

void Transport::break_off(const std::string& peer, Link& link) {
  if (std::exchange(link.is_broken, true)) return;
  if (link.pushes.empty())
    nixl_->forget(link.alias);
  else
    remnants_.push_back({link.alias, std::exchange(link.pushes, {}), now_});
  Lock lock(news_mutex_);
  broken_.insert(peer);
  eventfd_write(news_fd_, 1);
}

bool Transport::drain(Remnant& remnant) {
  for (Push& each : remnant.pushes) {
    if (!each.request) continue;
    remnant.last_busy = Clock::now();
    if (nixl_->progress(each.request) != Nixl::Outcome::under_way)
      nixl_->release(std::exchange(each.request, nullptr));
  }
  if (now_ - remnant.last_busy < kLinger) return true;
  return nixl_->forget(remnant.alias), false;
}

Transport::Messages Transport::take_messages() {
  Lock lock(news_mutex_);
  return std::exchange(messages_, {});
}

std::set<std::string> Transport::broken_links() {
  Lock lock(news_mutex_);
  return broken_;
}

std::pair<double, double> Transport::last_heard(const std::string& peer) {
  Lock lock(news_mutex_);
  auto found = heard_.find(peer);
  auto heard = found == heard_.end() ? Clock::time_point() : found->second;
  return {Seconds(listened_.time_since_epoch()).count(), Seconds(heard.time_since_epoch()).count()};
}

// --- The thread ---

void Transport::serve() {
  prctl(PR_SET_TIMERSLACK, 1000);
  while (!is_stopping_) {
    look();
    auto idle = Clock::now() - active_at_;
    if (idle < kSpin && callers_ == 0) {
      std::this_thread::yield();
      continue;
    }
    auto pause = std::clamp(idle / 16, kShortestPause, kLongestPause);
    timespec most{0, std::chrono::nanoseconds(pause).count()};
    pollfd wake{wake_fd_, POLLIN, 0};
    if (eventfd_t count; ppoll(&wake, 1, &most, nullptr) > 0)
      eventfd_read(wake_fd_, &count), active_at_ = Clock::now();
  }
}

void Transport::look() {
  Lock lock(mutex_);
  now_ = Clock::now();
  nixl_->receive([&](const char* peer, std::string_view packet) {
    try {
      hear(peer, PacketReader(packet));
    } catch (const std::out_of_range&) {  // it is no packet of Peerlane's
    }
  });
  for (auto& [peer, link] : links_) tend(peer, link);
  remnants_.remove_if([&](Remnant& each) { return !drain(each); });
  for (auto& [queue, client] : clients_) feed(*queue, client);
  if (now_ - swept_at_ > 1s) retired_->sweep(), swept_at_ = now_;
  Lock news_lock(news_mutex_);
  listened_ = now_;
}

void Transport::hear(const std::string& peer, PacketReader packet) {
  auto kind = packet.get<Packet>();
  Link* link = working_link(peer);
  if (kind != Packet::heartbeat) active_at_ = Clock::now();
  if (link && now_ - link->heard > timeout_) link->echoed = now_;  // a silence excuses it
  if (link && kind == Packet::heartbeat) {
    bool is_first = !std::exchange(link->peers_beat, packet.get<uint64_t>());
    if (is_first) link->beaten = {};  // it is echoed at once, to prove a new link
    auto echo = packet.get<uint64_t>();
    if (link->echo < echo && echo <= link->last_beat) link->echo = echo, link->echoed = now_;
  }
  {
    Lock lock(news_mutex_);
    if (link) heard_[peer] = link->heard = Clock::now();
    if (kind == Packet::message) {
      messages_.emplace_back(peer, packet.rest());
      eventfd_write(news_fd_, 1);
    }
  }
  if (kind == Packet::read && link) answer_read(peer, *link, packet);
  if (kind == Packet::answer) {
    auto number = packet.get<uint64_t>();
    finish(number, packet.get<char>());
  }
}

void Transport::answer_read(const std::string& peer, Link& link, PacketReader packet) {
  Push begun{nullptr, {}, packet.get<uint64_t>(), false};
  std::map<uint64_t, Region> targets;
  for (auto left = packet.get<size_t>(); left > 0; --left) {
    Region target = packet.get_region();
    targets[target.key] = target;
  }
  std::vector<Write> writes;
  while (!packet.rest().empty()) {
    auto run = packet.get<ReadRun>();
    auto source = registrations_.find(run.source_key);
    if (source == registrations_.end() || source->second->is_retired() ||
        !holds(source->second->region(), run.source_offset, run.size))
      return tell(peer, link, PacketWriter(Packet::answer).put(begun.number).put(false));
    begun.sources.insert(source->second);
    writes.push_back({&source->second->region(), &targets.at(run.target_key), run.source_offset,
                      run.target_offset, run.size});
  }
  if (!writes.empty()) push(peer, link, std::move(begun), writes);
}

void Transport::push(const std::string& peer, Link& link, Push begun,
                     std::span<const Write> writes) {
  bool is_sound = !link.is_broken;
  for (const Write& write : writes)
    if (is_sound && link.known_regions.insert(write.target->key).second)
      is_sound = nixl_->load(renamed(write.target->metadata, peer, link.alias));
  if (is_sound) {
    is_sound = (begun.request = nixl_->start(link.alias, writes));
    link.pushes.push_back(std::move(begun));  // some of its writes may have begun either way
  }
  if (!is_sound) break_off(peer, link);
}

// Reports the pushes that have ended, and sends a heartbeat when one is due.
void Transport::tend(const std::string& peer, Link& link) {
  while (!link.pushes.empty()) {
    Nixl::Outcome outcome = nixl_->progress(link.pushes.front().request);
    if (outcome == Nixl::Outcome::failed) return break_off(peer, link);
    if (outcome == Nixl::Outcome::under_way) break;
    Push ended = std::move(link.pushes.front());
    link.pushes.erase(link.pushes.begin());
    nixl_->release(ended.request);
    active_at_ = link.heard = Clock::now();
    if (ended.is_own)
      finish(ended.number, true);
    else
      tell(peer, link, PacketWriter(Packet::answer).put(ended.number).put(true));
  }
  if (now_ - link.beaten > timeout_ / 4) beat(peer, link);
  // When both sides connect anew at once, UCX can leave a link that swallows all it is given. One
  // that has worked, to a peer that is silent altogether, is merely cut, and is kept.
  bool is_cut = link.echo != link.first_beat && now_ - link.heard > timeout_;
  if (now_ - link.echoed > 2 * timeout_ && !is_cut) break_off(peer, link);
}

void Transport::beat(const std::string& peer, Link& link) {
  link.beaten = now_;
  tell(peer, link, PacketWriter(Packet::heartbeat).put(++link.last_beat).put(link.peers_beat));
}

// --- The chunks of this process ---

void Transport::attach(NetworkQueue& queue, const std::string& peer) {
  auto lock = take_turn();
  if (nixl_) clients_[&queue].peer = peer;
}

void Transport::detach(NetworkQueue& queue) {
  auto lock = take_turn();
  if (auto client = clients_.extract(&queue)) give_up(queue, client.mapped(), true);
}

bool Transport::has_chunks_out(NetworkQueue& queue) {
  auto lock = take_turn();
  return clients_.contains(&queue) && clients_[&queue].out > 0;
}

bool Transport::has_abandoned_chunks(NetworkQueue& queue) {
  auto lock = take_turn();
  return clients_.contains(&queue) && clients_[&queue].abandoned > 0;
}

void Transport::feed(NetworkQueue& queue, Client& client) {
  Link* link = working_link(client.peer);
  while (link && !link->is_broken) {
    if (!client.is_waiting()) client.waits_since = now_;
    {
      auto lock = engine_.lock();
      if (queue.is_closed) link = nullptr;
      if (link && !client.next) client.next = queue.take();
    }
    if (!link || !client.next || client.out >= client.window) break;
    start(queue, client, *link, *std::exchange(client.next, {}));
  }
  if (!link || link->is_broken) return give_up(queue, client, true);
  if (!client.is_waiting()) return;
  auto silence = now_ - std::max(link->heard, client.waits_since);
  if (silence > timeout_) return give_up(queue, client, false);
  if (std::min(silence, now_ - link->beaten) > kBeatWhileWaiting) beat(client.peer, *link);
}

void Transport::start(NetworkQueue& queue, Client& client, Link& link,
                      const NetworkRequest& request) {
  uint64_t number = ++last_number_;
  Chunk& chunk = chunks_[number] = {&queue, request.number, request.is_staged, false, {}, now_};
  ++client.out, active_at_ = Clock::now();

  std::set<Registered> here;
  std::map<uint64_t, std::shared_ptr<const Region>> there;
  std::vector<Write> runs;  // as if it wrote
  for (auto [local, remote, size] : request.runs) {
    auto [registration, offset] = find(local, size);
    auto& region = there[remote >> kWindowBits];
    if (!region) {
      Lock lock(news_mutex_);
      if (windows_.contains(remote >> kWindowBits)) region = windows_[remote >> kWindowBits];
    }
    if (!registration || !region) return finish(number, false);
    here.insert(registration);
    runs.push_back({&registration->region(), region.get(), offset,
                    remote % (uint64_t{1} << kWindowBits), size});
  }
  if (request.writes) {
    tell(client.peer, link, PacketWriter(Packet::writing));
    push(client.peer, link, {nullptr, here, number, true}, runs);
    return;
  }
  PacketWriter packet(Packet::read);
  packet.put(number).put(here.size());
  for (const Registered& target : chunk.targets = here) packet.put(target->region());
  for (auto [local, remote, local_offset, remote_offset, size] : runs)
    packet.put(ReadRun{remote->key, remote_offset, local->key, local_offset, size});
  tell(client.peer, link, packet);
}

void Transport::finish(uint64_t number, bool has_arrived) {
  auto found = chunks_.extract(number);
  if (!found) return;
  Chunk& chunk = found.mapped();
  Client& client = clients_.at(chunk.queue);
  --client.out, client.abandoned -= chunk.is_abandoned;
  // Heartbeats queue behind the chunks, so a slow link gets fewer of those at a time.
  bool was_slow = Clock::now() - chunk.started > timeout_ / 8;
  client.window = std::clamp<size_t>(client.window + (was_slow ? -1 : 1), 1, kMostChunksOut);
  has_arrived &= std::ranges::none_of(chunk.targets, &Registration::is_retired);
  auto lock = engine_.lock();
  if (chunk.is_abandoned) return chunk.queue->release(chunk.number_in_queue);
  chunk.queue->end(chunk.number_in_queue, has_arrived ? Failure{} : Failure{Cause::lost}, false);
}

// Fails all that waits for the network. Unless it is `for_good`, the end of a chunk is still heard.
void Transport::give_up(NetworkQueue& queue, Client& client, bool for_good) {
  for (auto& [number, chunk] : chunks_) {
    if (chunk.queue != &queue || std::exchange(chunk.is_abandoned, true)) continue;
    ++client.abandoned;
    for (const Registered& target : chunk.targets) {
      target->is_in_doubt = true;
      if (!chunk.is_staged) target->retire();  // its owner may now put other bytes there
    }
    auto lock = engine_.lock();
    queue.end(chunk.number_in_queue, {Cause::lost}, true);
  }
  if (for_good) {
    std::erase_if(chunks_, [&](auto& entry) { return entry.second.queue == &queue; });
    client.out = client.abandoned = 0;
  }
  auto lock = engine_.lock();
  queue.is_closed |= for_good;
  while (auto waiting = client.next ? std::exchange(client.next, {}) : queue.take())
    queue.end(waiting->number, {Cause::lost}, false);
}

}  // namespace peerlane::network
