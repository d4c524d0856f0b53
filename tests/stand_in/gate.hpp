// Every driver call comes in through a gate, which locks, counts, and turns throws into results.
#pragma once

#include <type_traits>

#include "driver.hpp"

namespace stand_in {

enum class Call {
  plain,
  allocates,    // fails, when told to, for want of memory
  polls,        // returns its result, and is not counted while that is NOT_READY
  initializes,  // allowed before cuInit
  informs,      // always allowed, and never counted
};

struct Entry {
  std::string name;
  int since;  // the CUDA version that brought this signature
  Call call;
  std::array<void*, 3> functions;  // by caller
};

const Entry* add_entry(Entry entry);
Result enter(const Entry& entry, Caller by, Result (*body)(void*), void* closure);

template <auto kFunction>
struct Gate;

template <class Returned, class... Arguments, Returned (*kFunction)(Arguments...)>
struct Gate<kFunction> {
  static const Entry* offer(std::string name, int since, Call call = Call::plain) {
    std::array functions = {reinterpret_cast<void*>(pass<Caller::program>),
                            reinterpret_cast<void*>(pass<Caller::program_with_per_thread_streams>),
                            reinterpret_cast<void*>(pass<Caller::framework>)};
    return entry = add_entry({name.substr(0, name.find("_v")), since, call, functions});
  }

 private:
  template <Caller kCaller>
  static Result pass(Arguments... arguments) {
    auto body = [&] {
      if constexpr (std::is_void_v<Returned>)
        return kFunction(arguments...), SUCCESS;
      else
        return kFunction(arguments...);
    };
    auto call = [](void* closure) { return (*static_cast<decltype(body)*>(closure))(); };
    return enter(*entry, kCaller, call, &body);
  }

  static inline const Entry* entry;
};

// Makes a function known to cuGetProcAddress, under its name without any "_v2".
#define OFFER(function, ...) Gate<function>::offer(#function, __VA_ARGS__)
using Offers = std::vector<const Entry*>;

}  // namespace stand_in
