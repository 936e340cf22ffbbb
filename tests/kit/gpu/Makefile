# Builds the software GPU as $(OUT)/libcuda.so.1. The script `softgpu` runs this.
KERNELS ?= $(abspath ../../../lib/cuda/kernels)

COMPILE := $(CXX) -std=c++17 -g1 -fPIC -fvisibility=hidden -fcf-protection=none -Wall -Werror -MMD -MP -c
OBJECTS := $(OUT)/kernels.o $(OUT)/driver.o $(OUT)/grid.o

all: $(OUT)/libcuda.so.1 $(OUT)/verbs.so

$(OUT)/verbs.so: verbs.cpp Makefile | $(OUT)
	$(CXX) -shared -fPIC -O1 -Wall -Werror $< -o $@

# cudarc looks for libcuda.so first. The move keeps the old library whole for programs that are running.
$(OUT)/libcuda.so.1: $(OBJECTS)
	$(CXX) -shared -pthread -Wl,-soname,libcuda.so.1,-z,defs,-z,nodelete $^ -o $@.new
	mv $@.new $@
	ln -sf libcuda.so.1 $(OUT)/libcuda.so

$(OUT)/kernels.cpp: $(wildcard $(KERNELS)/*.cu $(KERNELS)/*.cuh) translate.py Makefile | $(OUT)
	$(CXX) -E -x c++ -nostdinc -D__CUDA_ARCH__=900 -D__global__=__global__ $(KERNELS)/kernels.cu -o $(OUT)/kernels.ii
	python3 translate.py <$(OUT)/kernels.ii >$@

# The GPU's compilers judge the kernels' style. Floats must round as they do there.
$(OUT)/kernels.o: $(OUT)/kernels.cpp
	$(COMPILE) -O1 -w -ffp-contract=off -fno-strict-aliasing -fno-exceptions -include device/ptx.h $< -o $@

$(OUT)/grid.o: device/grid.cpp Makefile | $(OUT)
	$(COMPILE) -O1 $< -o $@

# As one unit, since the standard library's headers take longer than any of these files.
$(OUT)/driver.o: $(wildcard driver/*.cpp) Makefile | $(OUT)
	$(COMPILE) $(addprefix -include ,$(wildcard driver/*.cpp)) -x c++ /dev/null -MF $(OUT)/driver.d -o $@

$(OUT):
	mkdir -p $@

.DELETE_ON_ERROR:
-include $(OBJECTS:.o=.d)
