#include "cuda/launch.hpp"

namespace peerlane::cuda {
namespace {

RunTable table_of(std::span<const Chunk> chunks) {
  RunTable table;
  for (auto [target, source, size] : chunks) table.add(target, source, size);
  return table;
}

// Returns the memory of the kernel's table, or null if nothing was launched for want of it.
Resource launch_runs(const Kernel& kernel, Handle stream, std::span<const Chunk> chunks) {
  RunTable table = table_of(chunks);
  std::shared_ptr<TableMemory> memory = kernel.tables->take(table.nbytes());
  if (memory) table.launch(kernel, stream, memory->address());
  return memory;
}

}  // namespace

Resource launch(const Method& method, Handle stream, std::span<const Fence> fences,
                std::span<const Chunk> chunks) {
  const auto& [link, shut_to_peers, kernel] = method;
  Resource table;  // a kernel may be reading it until the handler has waited
  try {
    for (const Fence& fence : fences) check(driver.wait_for_event(stream, fence.event.get(), 0));
    if (kernel.tables && (table = launch_runs(kernel, stream, chunks))) {
      auto both =
          std::make_shared<std::pair<Resource, Resource>>(link.worker().record(stream), table);
      return {both, both->first.get()};
    }
    for (auto [target, source, size] : chunks)
      if (kernel && !kernel.tables)
        launch_strided(kernel, stream, target, source, size);
      else
        make_copy_calls(link, shut_to_peers, stream, target, source, size);
    return link.worker().record(stream);
  } catch (Error&) {
    insist(driver.synchronize_stream, stream);
    throw;
  }
}

Cost cost_of(const Method& method, Chunk chunk) {
  const auto& [link, shut_to_peers, kernel] = method;
  if (kernel) return {1, kernel.tables ? table_of({&chunk, 1}).nbytes() : 0};
  return {count_copy_calls(link, shut_to_peers, chunk.target, chunk.source, chunk.size), 0};
}

void copy_now(const Method& method, Chunk chunk) {
  Gpu::Current current(method.link.worker());
  Resource stream = method.link.worker().idle_stream();
  Resource end = launch(method, stream.get(), {}, {&chunk, 1});
  check(insist(driver.synchronize_stream, stream.get()));
}

}  // namespace peerlane::cuda
