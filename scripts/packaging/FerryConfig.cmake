# For find_package(Ferry). Defines the target Ferry::ferry.
if(NOT TARGET Ferry::ferry)
  # Through /lib, where that is a link to /usr/lib, the prefix would come out as /.
  get_filename_component(_ferry_here "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
  get_filename_component(_ferry_prefix "${_ferry_here}/../../.." ABSOLUTE)
  add_library(Ferry::ferry SHARED IMPORTED)
  set_target_properties(Ferry::ferry PROPERTIES
    IMPORTED_LOCATION "${_ferry_prefix}/lib/libferry.so.1"
    IMPORTED_SONAME libferry.so.1
    INTERFACE_INCLUDE_DIRECTORIES "${_ferry_prefix}/include/ferry")
  unset(_ferry_here)
  unset(_ferry_prefix)
endif()
