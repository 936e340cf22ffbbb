# find_package(allfold)
#   checks this installation, and defines NCCL::nccl (and NCCL::nccl_static, where there is an archive).
# find_package(allfold COMPONENTS check)
#   defines only allfold_check_nccl(), for a project that brings its own NCCL.

if(CMAKE_VERSION VERSION_LESS 3.19)
  set(allfold_FOUND FALSE)
  set(allfold_NOT_FOUND_MESSAGE "allfold needs CMake 3.19 or later")
  return()
endif()
foreach(_allfold_component IN LISTS allfold_FIND_COMPONENTS)
  if(_allfold_component MATCHES "^(check|nccl)$")
    set(allfold_${_allfold_component}_FOUND TRUE)
  elseif(allfold_FIND_REQUIRED_${_allfold_component})
    set(allfold_FOUND FALSE)
    set(allfold_NOT_FOUND_MESSAGE "allfold has the components check and nccl, not ${_allfold_component}")
    return()
  endif()
endforeach()

include("${CMAKE_CURRENT_LIST_DIR}/allfoldCheck.cmake")
if(allfold_FIND_COMPONENTS STREQUAL "check")
  return()
endif()

get_filename_component(_allfold_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." REALPATH)
allfold_check_nccl(PREFIX "${_allfold_prefix}")

if(EXISTS "${_allfold_prefix}/lib/libnccl_static.a" AND NOT TARGET NCCL::nccl_static)
  add_library(NCCL::nccl_static STATIC IMPORTED)
  set_target_properties(NCCL::nccl_static PROPERTIES
    IMPORTED_LOCATION "${_allfold_prefix}/lib/libnccl_static.a"
    INTERFACE_INCLUDE_DIRECTORIES "${_allfold_prefix}/include"
    INTERFACE_LINK_LIBRARIES "pthread;dl;rt;m")
endif()
unset(_allfold_prefix)
