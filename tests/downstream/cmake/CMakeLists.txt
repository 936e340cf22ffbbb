# cmake -B build -DCMAKE_PREFIX_PATH="$(allfold config --prefix)"
cmake_minimum_required(VERSION 3.19)
project(sum C)

find_package(allfold 0.1 REQUIRED)

add_executable(sum ../main.c)
target_link_libraries(sum PRIVATE NCCL::nccl)

if(TARGET NCCL::nccl_static)
  add_executable(sum_static ../main.c)
  target_link_libraries(sum_static PRIVATE NCCL::nccl_static)
endif()
