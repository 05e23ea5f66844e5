# Builds the CPU kernels and driver.cpp with no torch, and runs them: make -j2 -C tests/native TARGET
#   sanitized   Clang with ASan and UBSan, on each instruction set that this CPU has
#   wide        the same, with the 16-lane code lowered to the baseline instruction set
#   aarch64     NEON, under qemu-user
CSRC = ../../csrc
OUT = ../../build/native
SEEDS ?= 1000
export OMP_WAIT_POLICY = passive
export LSAN_OPTIONS = print_suppressions=0

# Optimising the instrumented kernels takes minutes, which is longer than running them unoptimised.
SANITIZE = -O0 -gline-tables-only -fsanitize=address,undefined -fno-sanitize-recover=all
SANITIZE += -fsanitize-address-outline-instrumentation
FLAGS = -std=c++20 -ffp-contract=fast -fno-math-errno -Wall -Werror -Wno-psabi -I$(CSRC)
FLAGS += -DSEQEXT_EXACT_SCRATCH
COMMON = driver $(filter-out isa_%,$(basename $(notdir $(wildcard $(CSRC)/cpu/*.cpp)))) isa_baseline
X86 = $(if $(filter x86_64,$(shell uname -m)),isa_avx512 isa_avx2)

sanitized.compile = clang++ $(SANITIZE)
sanitized.objects = $(X86) $(COMMON)
# One build of the kernels stands in for all three.
wide.compile = clang++ $(SANITIZE) -DSEQEXT_PORTABLE_BYTES=64 -DkAvx2=kBaseline -DkAvx512=kBaseline
wide.objects = $(COMMON)
aarch64.compile = aarch64-linux-gnu-g++ -O2
aarch64.objects = $(COMMON)
aarch64.launch = qemu-aarch64 -L /usr/aarch64-linux-gnu
driver.flags = -O2 -fno-sanitize=all
isa_avx2.flags = -march=x86-64-v3
isa_avx512.flags = -march=x86-64-v4

vpath %.cpp $(CSRC)/cpu

define build
.PHONY: $1
$1: $(OUT)/$1/driver
	$($1.launch) $$< $(SEEDS)
$(OUT)/$1/driver: $(patsubst %,$(OUT)/$1/%.o,$($1.objects))
	@$($1.compile) -Wl,--no-as-needed -fopenmp $$^ -o $$@
$(OUT)/$1/%.o: %.cpp Makefile
	@mkdir -p $$(@D)
	@echo $1: $$<
	@$($1.compile) $(FLAGS) $$($$*.flags) -MMD -MP -c $$< -o $$@
endef

$(foreach name,sanitized wide aarch64,$(eval $(call build,$(name))))
-include $(wildcard $(OUT)/*/*.d)
