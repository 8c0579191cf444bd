# Run by ./build, from the output folder.

COMMON := -std=c++17 -march=native -fPIC -fno-semantic-interposition -MMD -MP -Istandin $(CXXFLAGS)
HOST := $(COMMON) -O2 -Wall -Wextra
# -O3 stands in for `#pragma unroll`. device/sanitizer.cpp reports what the sanitizers find.
DEVICE := $(COMMON) -O3 -fno-strict-aliasing -fno-math-errno -ffp-contract=fast \
	-fsanitize=alignment,bounds -fno-sanitize-recover=all -include standin/device/prelude.h
# Fibers and the fault handler outlive any dlclose.
LINK := -shared -Wl,-z,nodelete,-z,defs,-Bsymbolic

KERNELS := $(patsubst %.cu,objects/%.o,$(wildcard kernels/*.cu))
DRIVER := $(patsubst standin/%.cpp,objects/%.o,$(wildcard standin/driver/*.cpp standin/device/*.cpp))
FAULTS := $(patsubst standin/%.cpp,objects/%.o,$(wildcard standin/faults/*.cpp))

.DELETE_ON_ERROR:

# As in a real installation, the names without a version are links. The tests' own calls use them.
libcublas.so.13: libcuda.so.1 objects/cublas.o
	$(CXX) $(LINK) -Wl,-soname,$@,-rpath,'$$ORIGIN' -o $@ objects/cublas.o libcuda.so.1
	ln -sf $@ libcublas.so

libcuda.so.1: $(KERNELS) $(DRIVER) sources
	$(CXX) $(LINK) -Wl,-soname,$@ -o $@ $(KERNELS) $(DRIVER) -pthread
	ln -sf $@ libcuda.so

faults: $(FAULTS) libcublas.so.13
	$(CXX) -Wl,-rpath,'$$ORIGIN' -o $@ $^ libcuda.so.1 -pthread

objects/cublas.o objects/device/tensor_cores.o: HOST += -O3 -fno-trapping-math
objects/faults/%.o: HOST += -O0

objects/%.o: standin/%.cpp standin/Makefile settings
	mkdir -p $(@D)
	$(CXX) $(HOST) -c -o $@ $<

# In an unnamed namespace, files cannot clash, and .bss holds just their __shared__ variables.
# Under a name of its own, that section gets symbols for its bounds from the linker.
objects/kernels/%.o: SECTION = shared_$(subst -,_,$(basename $(@F)))
objects/kernels/%.o: kernels/%.cu standin/Makefile settings
	mkdir -p $(@D)
	printf 'namespace {\n#include "$<"\n}\n' | $(CXX) $(DEVICE) -DSTANDIN_SECTION=$(SECTION) -xc++ -c -o $@ -
	objcopy --rename-section .bss=$(SECTION) $@

-include $(wildcard objects/*.d objects/*/*.d)
