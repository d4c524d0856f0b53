cmake_minimum_required(VERSION 3.26)

# Before project(), which would first complain of a missing compiler.
if(NOT CMAKE_HOST_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "Peerlane needs Linux: it is built on memfd and futex.")
endif()

project(peerlane LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_native STABLE_ABI NOMINSIZE LTO NB_SUPPRESS_WARNINGS
  native/channels/channel.cpp
  native/channels/ring.cpp
  native/channels/shared.cpp
  native/channels/shared_heap.cpp
  native/copy/cast.cpp
  native/copy/copy.cpp
  native/copy/delta.cpp
  native/copy/layout.cpp
  native/copy/nontemporal.cpp
  native/cuda/dma.cpp
  native/cuda/driver.cpp
  native/cuda/gpu.cpp
  native/cuda/kernels.cpp
  native/cuda/launch.cpp
  native/engine/engine.cpp
  native/engine/hazards.cpp
  native/engine/lanes.cpp
  native/engine/link_simulator.cpp
  native/engine/multipath.cpp
  native/engine/network_queue.cpp
  native/engine/progress_thread.cpp
  native/network/nixl.cpp
  native/network/registration.cpp
  native/network/transport.cpp
  native/python/casts.cpp
  native/python/channels.cpp
  native/python/deltas.cpp
  native/python/gpus.cpp
  native/python/heap.cpp
  native/python/jobs.cpp
  native/python/module.cpp
  native/python/network.cpp
  native/python/routes.cpp
  native/python/shortcuts.cpp
  native/python/signals.cpp
  native/python/trees.cpp
  native/python/view.cpp
)
target_include_directories(_native PRIVATE native)
target_compile_options(_native PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS _native LIBRARY DESTINATION peerlane)
