// Runs an AOTInductor package with no Python, and writes its first result to standard output.
// Arguments: seqext's CPU library, the package, a file of float32 input, and that input's sizes.
#include <ATen/ops/from_file.h>
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <cstdio>
#include <cstdlib>

int main(int argument_count, char** arguments) {
  if (!dlopen(arguments[1], RTLD_NOW)) return std::fprintf(stderr, "%s\n", dlerror()), 1;
  torch::inductor::AOTIModelPackageLoader package(arguments[2]);
  std::vector<int64_t> sizes;
  int64_t element_count = 1;
  for (int i = 4; i < argument_count; ++i)
    element_count *= sizes.emplace_back(std::atoll(arguments[i]));
  const at::Tensor input = at::from_file(arguments[3], false, element_count, at::kFloat);
  const at::Tensor output = package.run({input.view(sizes)})[0].contiguous();
  std::fwrite(output.data_ptr(), 1, output.nbytes(), stdout);
}
