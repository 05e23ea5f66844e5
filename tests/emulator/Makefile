# Builds csrc/cuda and its binding for the emulator. __init__.py sets OUT and TORCH.
CSRC := ../../csrc
FLAGS := -std=c++20 -fPIC -fno-strict-aliasing -MMD -MP -Wall \
  -Wno-unknown-pragmas -Iinclude -I$(CSRC) -isystem $(TORCH)/include -DUSE_CUDA \
  -DTORCH_TARGET_VERSION=0x020b000000000000 -DSEQEXT_OPS=seqext_emulated -DSEQEXT_DISPATCH_KEY=CPU
# Nothing is hidden, since the library of a user's cell links against this one.
# See memory.cpp.
CHECKED := -O1 -fsanitize=thread --param=tsan-instrument-func-entry-exit=0

# The linker keeps the first copy of an inline function, and the emulator needs unchecked ones.
OBJECTS := $(patsubst %,$(OUT)/%.o,$(wildcard *.cpp)) \
  $(patsubst $(CSRC)/%,$(OUT)/%.o,$(patsubst %,$(CSRC)/binding/%.cpp,call passes cuda_ops) \
    $(filter-out %/cublas_abi.cpp,$(wildcard $(CSRC)/cuda/*.cpp)) $(wildcard $(CSRC)/cuda/*.cu))

$(OUT)/emulator.so: $(OBJECTS)
	g++ -shared $^ -o $@ -L$(TORCH)/lib -ltorch_cpu -Wl,-Bsymbolic \
	  -Wl,--wrap=torch_get_const_data_ptr,--wrap=aoti_torch_empty_strided

$(OUT)/%.cpp.o: %.cpp Makefile
	@mkdir -p $(@D)
	g++ $(FLAGS) -O2 -c $< -o $@

$(OUT)/%.cpp.o: $(CSRC)/%.cpp Makefile
	@mkdir -p $(@D)
	g++ $(FLAGS) -O1 -c $< -o $@

$(OUT)/%.cu.o: $(CSRC)/%.cu Makefile
	@mkdir -p $(@D)
	g++ $(FLAGS) $(CHECKED) -xc++ -c $< -o $@

-include $(OBJECTS:.o=.d)
