# A project that takes only the check from allfold, and whichever NCCL its user has:
# cmake -B build -DCMAKE_PREFIX_PATH="$(allfold config --prefix)" -DNCCL_ROOT=/opt/nccl
cmake_minimum_required(VERSION 3.19)
project(sum C)

find_package(allfold REQUIRED COMPONENTS check)
allfold_check_nccl(REQUIRE ">=2.18, <3" RUN)

add_executable(sum ../main.c)
target_link_libraries(sum PRIVATE NCCL::nccl)
