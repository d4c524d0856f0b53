# `run` includes this into the project's CMakeLists.txt. SANITIZER_FLAGS apply to our code alone.
#
# File by file, the compiler spends most of its time on the same templates again and again, so the
# module is built as two units. If private names clash within one, move a file out of it.
function(instrument)
  get_target_property(sources _native SOURCES)
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP core)
  list(FILTER sources INCLUDE REGEX "/python/|nontemporal")
  list(FILTER sources EXCLUDE REGEX "python/channels|view")
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP bindings)
  set_source_files_properties(native/python/heap.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  set_target_properties(_native PROPERTIES UNITY_BUILD_MODE GROUP)

  separate_arguments(flags UNIX_COMMAND ${SANITIZER_FLAGS})
  target_compile_options(_native PRIVATE ${flags} -w)
  target_link_options(_native PRIVATE ${flags})
endfunction()

set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
cmake_language(DEFER CALL instrument)
