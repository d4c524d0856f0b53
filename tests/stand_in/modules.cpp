// Modules and their kernels. Of the PTX only the signatures are read: `kernel_library.cpp` runs.
#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "gate.hpp"
#include "kernel_library.hpp"

namespace stand_in {
namespace {

struct Function {
  Context* context;
  const CompiledKernel* compiled;
  unsigned most_threads;
};

struct Module {
  Context* context;
  std::string ptx;
  std::map<std::string, Function> functions{};
};

// What one launch reaches. The regions that it touches count as in use until it ends.
class LaunchMemory final : public KernelMemory {
 public:
  explicit LaunchMemory(const Context& context) : context_(context) {}

  ~LaunchMemory() {
    std::lock_guard lock(driver->mutex);
    for (Region* region : touched_) --region->users;
  }

  Window window_at(Address address, size_t size, Access access) override {
    std::lock_guard lock(driver->mutex);
    Region* region = region_at(address);
    require(region && size <= region->end - address, ILLEGAL_ADDRESS);
    require((access_of(context_, *region) & access) == access, ILLEGAL_ADDRESS);
    if (region->is_going) die("memory was freed, unmapped or unregistered while a kernel uses it");
    if (touched_.insert(region).second) check_still_mapped(*region), ++region->users;
    if (!region->on_device())
      return {region->begin, region->end, reinterpret_cast<char*>(region->begin)};
    return {region->begin, region->end, reservation_around(address)->shadow_of(region->begin),
            kDeviceMask, region->device != context_.device && driver->machine.p2p == P2p::zeros};
  }

 private:
  const Context& context_;
  std::set<Region*> touched_;
};

const CompiledKernel* compiled_kernel(const char* name) {
  static void* library = dlopen(driver->kernel_library.c_str(), RTLD_NOW);
  if (!library) die(dlerror());
  using Find = const CompiledKernel* (*)(const char*);
  return reinterpret_cast<Find>(dlsym(library, "stand_in_kernel"))(name);
}

size_t number_after(const std::string& ptx, const std::string& words, size_t from = 0) {
  size_t at = ptx.find(words, from);
  require(at != std::string::npos, INVALID_PTX);
  return std::atoi(ptx.c_str() + at + words.size());
}

// Loading code may wait for the kernels that are running.
void cuModuleLoadData(Module** module, const char* ptx) {
  Context& context = current_context();
  check_unsafe_call();
  require(module && ptx);
  require(number_setting("STAND_IN_JIT", 1, 1), JIT_COMPILATION_DISABLED);
  number_after(ptx, ".version ");
  wait_for(last_work_of(context), context);
  static auto* modules = new std::deque<Module>;
  *module = &modules->emplace_back(Module{&context, ptx});
}

void cuModuleGetFunction(Function** function, Module* module, const char* name) {
  require(&current_context() == required(module).context, INVALID_HANDLE);
  size_t entry = module->ptx.find(std::string(".entry ") + name + "(");
  const CompiledKernel* compiled = compiled_kernel(name);
  require(entry != std::string::npos && compiled, NOT_FOUND);
  if (number_after(module->ptx, "_param_0[", entry) != compiled->parameter_size)
    die(std::string("the PTX and the host disagree on the parameters of ") + name);
  unsigned most_threads = number_after(module->ptx, ".maxntid ", entry);
  required(function) = &(module->functions[name] = {module->context, compiled, most_threads});
}

std::vector<unsigned> shuffled(unsigned count) {
  std::vector<unsigned> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  std::shuffle(numbers.begin(), numbers.end(), driver->random);
  return numbers;
}

void cuLaunchKernel(Function* function, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                    unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                    Stream* handle, void** arguments, void** extra) {
  Context& context = current_context();
  StreamPtr stream = stream_for(handle);
  require(function && function->context == &context && stream->context == &context, INVALID_HANDLE);
  require(blocks > 0 && threads > 0 && threads <= function->most_threads && arguments);
  require(blocks_y * blocks_z * threads_y * threads_z == 1 && !shared_bytes && !extra,
          NOT_SUPPORTED);
  const CompiledKernel& kernel = *function->compiled;
  std::vector<uint64_t> parameters(kernel.parameter_size / sizeof(uint64_t));
  std::memcpy(parameters.data(), arguments[0], kernel.parameter_size);
  driver->urgent_copies += stream->priority < 0;
  auto run = [&context, &kernel, parameters, block_order = shuffled(blocks),
              thread_order = shuffled(threads)] {
    LaunchMemory memory(context);
    for (unsigned block : block_order)
      for (unsigned thread : thread_order)
        kernel.run_thread(parameters.data(), memory, block_order.size(), block, thread);
  };
  enqueue(stream, {.action = run});
}

const Offers module_offers = {
    OFFER(cuModuleLoadData, 2000, Call::allocates),
    OFFER(cuModuleGetFunction, 2000),
    OFFER(cuLaunchKernel, 4000),
};

}  // namespace
}  // namespace stand_in
