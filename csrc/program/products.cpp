// Built once for each instruction set, which SEQEXT_PRODUCTS names.
#include "program/products.h"

namespace seqext::program {

extern const Products SEQEXT_PRODUCTS;
const Products SEQEXT_PRODUCTS = {
    {multiply<float>, pack<float>}, {multiply<double>, pack<double>}, multiply_integers};

}  // namespace seqext::program
