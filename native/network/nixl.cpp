#include "network/nixl.hpp"

#include <dlfcn.h>

namespace peerlane::network {
namespace {

constexpr int kSuccess = 0, kInProgress = 1, kWrite = 1;

// `nixl_capi_agent_config_t`, for an agent with no thread and no lock of its own.
struct Configuration {
  bool has_progress_thread = false, listens = false;
  int port = 0, locking = 0;
  unsigned workers = 1;
  uint64_t progress_delay = 0, listener_delay = 0;
  bool has_telemetry = false;
};

template <class... Arguments>
class Function {
 public:
  Function(void* library, const std::string& name)
      : function_(reinterpret_cast<Pointer>(dlsym(library, ("nixl_capi_" + name).c_str()))) {
    if (!function_) throw std::runtime_error("this NIXL has no nixl_capi_" + name);
  }
  int operator()(Arguments... arguments) const { return function_(arguments...); }

 private:
  using Pointer = int (*)(Arguments...);
  Pointer function_;
};

void check(int status, const char* action) {
  if (status != kSuccess)
    throw std::runtime_error(std::string(action) + " has given status " + std::to_string(status));
}

std::string adopted(void* data, size_t size) {
  std::string copy(static_cast<char*>(data), size);
  free(data);
  return copy;
}

void* open(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW);  // for good: UCX hooks into the process
  if (!library) throw std::runtime_error(dlerror());
  return library;
}

}  // namespace

struct Nixl::Functions {
  using Text = const char*;
  void* in;

  Function<Text, const Configuration*, Handle*> create_agent{in, "create_configured_agent"};
  Function<Handle> destroy_agent{in, "destroy_agent"};
  Function<Handle*> create_parameters{in, "create_params"};
  Function<Handle, Text, Text> add_parameter{in, "params_add"};
  Function<Handle> destroy_parameters{in, "destroy_params"};
  Function<Handle, Text, Handle, Handle*> create_backend{in, "create_backend"};
  Function<Handle> drop_backend{in, "destroy_backend"};  // only its handle

  Function<int, Handle*> create_regions{in, "create_reg_dlist"};
  Function<Handle, Address, size_t, uint64_t, void*, size_t> add_region{in, "reg_dlist_add_desc"};
  Function<Handle> destroy_regions{in, "destroy_reg_dlist"};
  Function<Handle, Handle, Handle> register_memory{in, "register_mem"},
      deregister_memory{in, "deregister_mem"};
  Function<Handle, Handle, void**, size_t*, Handle> describe{in, "get_local_partial_md"};
  Function<Handle, Text, size_t, char**> load{in, "load_remote_md"};
  Function<Handle, Text> forget{in, "invalidate_remote_md"};

  Function<Handle, Text, Text, size_t, Handle> send{in, "gen_notif"};
  Function<Handle*> create_inbox{in, "create_notif_map"};
  Function<Handle> destroy_inbox{in, "destroy_notif_map"};
  Function<Handle, Handle, Handle> receive{in, "get_notifs"};
  Function<Handle, size_t*> count_senders{in, "notif_map_size"};
  Function<Handle, size_t, Text*> sender_at{in, "notif_map_get_agent_at"};
  Function<Handle, Text, size_t*> count_messages{in, "notif_map_get_notifs_size"};
  Function<Handle, Text, size_t, Text*, size_t*> message_at{in, "notif_map_get_notif"};

  Function<int, Handle*> create_runs{in, "create_xfer_dlist"};
  Function<Handle, Address, size_t, uint64_t> add_run{in, "xfer_dlist_add_desc"};
  Function<Handle> destroy_runs{in, "destroy_xfer_dlist"};
  Function<Handle, int, Handle, Handle, Text, Handle*, Handle> prepare{in, "create_xfer_req"};
  Function<Handle, Handle, Handle> post{in, "post_xfer_req"};
  Function<Handle, Handle> status{in, "get_xfer_status"}, release{in, "release_xfer_req"};
  Function<Handle> destroy_request{in, "destroy_xfer_req"};
};

// An object of NIXL's that ends with its scope.
class Nixl::Owned {
 public:
  Owned(const Function<Handle>& destroy, const auto& create, auto... arguments)
      : handle_(nullptr, destroy) {
    Handle made = nullptr;
    create(arguments..., &made);  // other calls refuse a null handle
    handle_.reset(made);
  }
  operator Handle() const { return handle_.get(); }

 private:
  std::unique_ptr<void, Function<Handle>> handle_;
};

Nixl::Nixl(const std::string& library, const std::string& name,
           const std::map<std::string, std::string>& parameters)
    : call_(new Functions{open(library)}) {
  Configuration configuration;
  check(call_->create_agent(name.c_str(), &configuration, &agent_), "making an agent");
  Owned listed(call_->destroy_parameters, call_->create_parameters);
  for (auto& [key, value] : parameters) call_->add_parameter(listed, key.c_str(), value.c_str());
  Handle backend;
  int status = call_->create_backend(agent_, "UCX", listed, &backend);
  status == kSuccess ? call_->drop_backend(backend) : call_->destroy_agent(agent_);
  check(status, "starting it");
}

Nixl::~Nixl() { call_->destroy_agent(agent_); }

std::string Nixl::metadata() {
  void* data;
  size_t size;
  Owned nothing(call_->destroy_regions, call_->create_regions, 0);
  check(call_->describe(agent_, nothing, &data, &size, nullptr), "describing the agent");
  return adopted(data, size);
}

// The key takes the place of the device's number, which UCX finds by itself. A peer cannot forget a
// region, and would refuse another one with the same address, size and number.
Nixl::Owned Nixl::list_of(const Region& region) {
  Owned list(call_->destroy_regions, call_->create_regions, int{region.on_gpu});
  call_->add_region(list, region.address, region.size, region.key, nullptr, 0);
  return list;
}

void Nixl::register_memory(Region& region) {
  void* data;
  size_t size;
  Owned list = list_of(region);
  check(call_->register_memory(agent_, list, nullptr), "registering");
  check(call_->describe(agent_, list, &data, &size, nullptr), "describing it");
  region.metadata = adopted(data, size);
}

void Nixl::deregister_memory(const Region& region) {
  call_->deregister_memory(agent_, list_of(region), nullptr);
}

bool Nixl::load(const std::string& metadata) {
  char* name = nullptr;
  int status = call_->load(agent_, metadata.data(), metadata.size(), &name);
  free(name);
  return status == kSuccess;
}

void Nixl::forget(const std::string& agent) { call_->forget(agent_, agent.c_str()); }

bool Nixl::send(const std::string& agent, std::string_view message) {
  return call_->send(agent_, agent.c_str(), message.data(), message.size(), nullptr) == kSuccess;
}

void Nixl::receive(const std::function<void(const char*, std::string_view)>& hear) {
  Owned inbox(call_->destroy_inbox, call_->create_inbox);
  call_->receive(agent_, inbox, nullptr);
  size_t senders = 0, messages = 0, size;
  const char *sender, *data;
  call_->count_senders(inbox, &senders);
  for (size_t i = 0; i < senders && call_->sender_at(inbox, i, &sender) == kSuccess; ++i) {
    if (call_->count_messages(inbox, sender, &messages) != kSuccess) continue;
    for (size_t j = 0; j < messages; ++j)
      if (call_->message_at(inbox, sender, j, &data, &size) == kSuccess) hear(sender, {data, size});
  }
}

Nixl::Handle Nixl::start(const std::string& agent, std::span<const Write> writes) {
  Owned here(call_->destroy_runs, call_->create_runs, int{writes[0].source->on_gpu});
  Owned there(call_->destroy_runs, call_->create_runs, int{writes[0].target->on_gpu});
  for (auto& [source, target, source_offset, target_offset, size] : writes) {
    call_->add_run(here, source->address + source_offset, size, source->key);
    call_->add_run(there, target->address + target_offset, size, target->key);
  }
  Handle request;
  if (call_->prepare(agent_, kWrite, here, there, agent.c_str(), &request, nullptr) != kSuccess)
    return nullptr;
  if (call_->post(agent_, request, nullptr) >= kSuccess) return request;
  release(request);
  return nullptr;
}

Nixl::Outcome Nixl::progress(Handle request) {
  int status = call_->status(agent_, request);
  if (status == kInProgress) return Outcome::under_way;
  return status == kSuccess ? Outcome::arrived : Outcome::failed;
}

void Nixl::release(Handle request) {
  call_->release(agent_, request);
  call_->destroy_request(request);
}

}  // namespace peerlane::network
