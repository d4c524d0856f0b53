// This process's end of the network: a thread that moves chunks and messages without the GIL.
//
// Bytes are only ever written. To read, a process asks the owner to write them to it, since UCX
// aborts the owner when a connection is reset in a read over TCP.
#pragma once

#include <list>
#include <mutex>
#include <set>
#include <thread>

#include "engine/network_queue.hpp"
#include "network/packets.hpp"
#include "network/registration.hpp"

namespace peerlane::network {

// The engine orders transfers by address, so each remote region gets a *window* of addresses that
// no local memory can have.
constexpr int kWindowBits = 44;

class Transport {
 public:
  using Seconds = std::chrono::duration<double>;

  using Messages = std::vector<std::pair<std::string, std::string>>;  // each with its sender

  // It waits on the eventfd `wake_fd`, and adds to `news_fd` at a message or a broken link.
  Transport(Engine& engine, std::unique_ptr<Nixl> nixl, Seconds timeout, int wake_fd, int news_fd);
  ~Transport() { close(); }
  // Once this returns, the network touches no memory, and all other calls do nothing.
  void close();

  // The engine may name the memory by the region's addresses, or for staging, by its own.
  Region register_memory(Range memory, bool on_gpu, bool is_staging);
  void deregister_memory(uint64_t key, bool is_in_doubt);
  bool is_registered(uint64_t key);
  void open_window(uint64_t window, Region region);
  void close_window(uint64_t window);

  // Makes a link to a peer, unless there is one.
  void connect(const std::string& peer, const std::string& metadata);
  void forget(const std::string& peer);
  void send(const std::string& peer, std::string_view message);

  // Moves the chunks of a queue, which has to live until `detach`.
  void attach(NetworkQueue& queue, const std::string& peer);
  // Requires that the queue is closed, and that none of its jobs is pending.
  void detach(NetworkQueue& queue);
  // Whether any of its chunks may still be on the network, abandoned or not.
  bool has_chunks_out(NetworkQueue& queue);
  bool has_abandoned_chunks(NetworkQueue& queue);

  // These never wait for the thread.
  Messages take_messages();
  // A broken link stays until it is forgotten.
  std::set<std::string> broken_links();
  // When the thread last listened, and when it last heard the peer, in seconds of `Clock`.
  std::pair<double, double> last_heard(const std::string& peer);

 private:
  using Lock = std::scoped_lock<std::mutex>;
  using Registered = std::shared_ptr<Registration>;

  // Writes that NIXL is making: for a chunk of this process, or for a peer's read.
  struct Push {
    Nixl::Handle request;
    std::set<Registered> sources;
    uint64_t number;
    bool is_own;
  };

  struct Link {
    // NIXL never again connects under a name for which a region has once failed to load.
    std::string alias;
    bool is_broken = false;
    Clock::time_point heard, beaten, echoed = Clock::now();
    // The numbers of heartbeats: of this side's first and last, of its last that the peer has
    // echoed, and of the peer's last.
    uint64_t first_beat = random_number(), last_beat = first_beat, echo = first_beat,
             peers_beat = 0;
    std::set<uint64_t> known_regions;
    std::vector<Push> pushes;
  };

  // What is left of a broken link. UCX goes on using the registrations of a push's two ends until
  // that has ended, and for a moment after it has reported a failure.
  struct Remnant {
    std::string alias;
    std::vector<Push> pushes;
    Clock::time_point last_busy;
  };

  struct Client {
    std::string peer;
    size_t window = 2, out = 0, abandoned = 0;  // in chunks
    std::optional<NetworkRequest> next;         // taken, so that its wait counts as silence
    Clock::time_point waits_since;

    bool is_waiting() const { return next || out > abandoned; }
  };

  struct Chunk {
    NetworkQueue* queue;
    uint64_t number_in_queue;
    bool is_staged, is_abandoned;
    std::set<Registered> targets;  // of a read
    Clock::time_point started;
  };

  std::unique_lock<std::mutex> take_turn();
  void serve();
  void look();
  void hear(const std::string& peer, PacketReader packet);
  void answer_read(const std::string& peer, Link& link, PacketReader packet);
  void beat(const std::string& peer, Link& link);
  void tend(const std::string& peer, Link& link);
  void push(const std::string& peer, Link& link, Push begun, std::span<const Write> writes);
  void tell(const std::string& peer, Link& link, std::string_view packet);
  void break_off(const std::string& peer, Link& link);
  // False once it can be dropped.
  bool drain(Remnant& remnant);
  Link* working_link(const std::string& peer);

  void feed(NetworkQueue& queue, Client& client);
  void start(NetworkQueue& queue, Client& client, Link& link, const NetworkRequest& request);
  void finish(uint64_t number, bool has_arrived);
  void give_up(NetworkQueue& queue, Client& client, bool for_good);
  std::pair<Registered, size_t> find(Address address, size_t size) const;

  Engine& engine_;
  const Clock::duration timeout_;
  const int wake_fd_, news_fd_;

  std::mutex mutex_;
  std::atomic<int> callers_ = 0;  // that wait for it
  std::unique_ptr<RetiredMappings> retired_ = std::make_unique<RetiredMappings>();
  std::unique_ptr<Nixl> nixl_;
  std::map<uint64_t, Registered> registrations_;
  std::map<Address, uint64_t> keys_;  // by the first address under which the engine knows each
  std::map<uint64_t, Address> first_addresses_;
  std::map<std::string, Link> links_;
  std::list<Remnant> remnants_;
  std::map<NetworkQueue*, Client> clients_;
  std::map<uint64_t, Chunk> chunks_;
  uint64_t last_number_ = random_number();
  Clock::time_point now_, active_at_, swept_at_;

  std::mutex news_mutex_;  // for what follows, and never held for long
  std::map<uint64_t, std::shared_ptr<const Region>> windows_;
  Messages messages_;
  std::set<std::string> broken_;
  std::map<std::string, Clock::time_point> heard_;
  Clock::time_point listened_;

  std::atomic<bool> is_stopping_ = false;
  std::thread thread_;
};

}  // namespace peerlane::network
