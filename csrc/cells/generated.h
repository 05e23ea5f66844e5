// Written by `python -m seqext._codegen.builtin_cells` from the steps in seqext/_core/cells.py.
// clang-format off
#pragma once

#include "inline.h"

namespace seqext {

struct SLSTM {
  static constexpr const char* kName = "SLSTM";
  static constexpr int kGates = 4, kStates = 4, kVectors = 0, kSaved = 4;
  static constexpr bool kRecurrent = true, kReadsH = false, kSumsProducts = true;
  static constexpr bool kHasOutputGate = false;

  template <class M, class V>
  static SEQEXT_INLINE void step(const V* x, const V* r, const V* prev_state, V* next_state,
                                 V* saved) {
    const V v0 = x[0];
    const V v1 = x[1];
    const V v2 = x[2];
    const V v3 = x[3];
    const V v4 = r[0];
    const V v5 = r[1];
    const V v6 = r[2];
    const V v7 = r[3];
    const V v8 = prev_state[1];
    const V v9 = prev_state[2];
    const V v10 = prev_state[3];
    const V v11 = v0 + v4;
    const V v12 = v1 + v5;
    const V v13 = M::template constant<V>(0.0);
    const auto v14 = v12 < v13;
    const V v15 = -v12;
    const V v16 = v14 ? v12 : v15;
    const V v17 = M::exp(v16);
    const V v18 = v14 ? v12 : v13;
    const V v19 = M::log1p(v17);
    const V v20 = v18 - v19;
    const V v21 = v10 + v20;
    const auto v22 = v9 == v13;
    const V v23 = ((v11 > v21) | (v11 != v11)) ? v11 : v21;
    const V v24 = v22 ? v11 : v23;
    const V v25 = v11 - v24;
    const V v26 = M::exp(v25);
    const V v27 = v21 - v24;
    const auto v28 = v27 >= v13;
    const V v29 = v28 ? v13 : v27;
    const V v30 = M::exp(v29);
    const V v31 = v8 * v30;
    const V v32 = v2 + v6;
    const V v33 = M::tanh(v32);
    const V v34 = v26 * v33;
    const V v35 = v31 + v34;
    const V v36 = v9 * v30;
    const V v37 = v26 + v36;
    const V v38 = v3 + v7;
    const V v39 = M::sigmoid(v38);
    const V v40 = v35 / v37;
    const V v41 = v39 * v40;
    next_state[0] = v41;
    next_state[1] = v35;
    next_state[2] = v37;
    next_state[3] = v24;
    saved[0] = v11;
    saved[1] = v12;
    saved[2] = v33;
    saved[3] = v39;
  }

  template <class M, class V>
  static SEQEXT_INLINE void step_grad(const V* saved, const V* prev_state, V* d, V* dx, V* dr) {
    const V v0 = prev_state[1];
    const V v1 = prev_state[2];
    const V v2 = prev_state[3];
    const V v3 = M::template constant<V>(1.0);
    const V v4 = saved[0];
    const V v5 = saved[1];
    const V v6 = M::template constant<V>(0.0);
    const auto v7 = v5 < v6;
    const V v8 = -v5;
    const V v9 = v7 ? v5 : v8;
    const V v10 = M::exp(v9);
    const V v11 = v7 ? v5 : v6;
    const V v12 = M::log1p(v10);
    const V v13 = v11 - v12;
    const V v14 = v2 + v13;
    const auto v15 = v1 == v6;
    const V v16 = ((v4 > v14) | (v4 != v4)) ? v4 : v14;
    const V v17 = v15 ? v4 : v16;
    const V v18 = v4 - v17;
    const V v19 = M::exp(v18);
    const V v20 = v14 - v17;
    const auto v21 = v20 >= v6;
    const V v22 = v21 ? v6 : v20;
    const V v23 = M::exp(v22);
    const V v24 = v0 * v23;
    const V v25 = saved[2];
    const V v26 = v19 * v25;
    const V v27 = v24 + v26;
    const V v28 = v1 * v23;
    const V v29 = v19 + v28;
    const V v30 = saved[3];
    const V v31 = v27 / v29;
    const V v32 = d[0];
    const V v33 = d[1];
    const V v34 = d[2];
    const V v35 = d[3];
    const V v36 = v31 * v32;
    const auto v37 = v32 == v6;
    const V v38 = v37 ? v6 : v36;
    const V v39 = v30 * v32;
    const V v40 = v39 / v29;
    const auto v41 = v39 == v6;
    const V v42 = v41 ? v6 : v40;
    const V v43 = v33 + v42;
    const V v44 = v31 * v40;
    const V v45 = -v44;
    const V v46 = v41 ? v6 : v45;
    const V v47 = v34 + v46;
    const V v48 = v3 - v30;
    const V v49 = v30 * v48;
    const V v50 = v38 * v49;
    const V v51 = v23 * v47;
    const V v52 = v1 * v47;
    const V v53 = v25 * v43;
    const V v54 = v47 + v53;
    const V v55 = v19 * v43;
    const V v56 = v25 * v25;
    const V v57 = v3 - v56;
    const V v58 = v55 * v57;
    const V v59 = v23 * v43;
    const V v60 = v0 * v43;
    const V v61 = v52 + v60;
    const V v62 = v23 * v61;
    const V v63 = v21 ? v6 : v62;
    const V v64 = -v63;
    const V v65 = v35 + v64;
    const V v66 = v19 * v54;
    const V v67 = -v66;
    const V v68 = v65 + v67;
    const V v69 = v15 ? v68 : v6;
    const V v70 = v66 + v69;
    const V v71 = v15 ? v6 : v68;
    const auto v72 = v4 < v14;
    const auto v73 = v4 == v14;
    const V v74 = M::template constant<V>(0.5);
    const V v75 = v71 * v74;
    const V v76 = v73 ? v75 : v71;
    const V v77 = v72 ? v6 : v76;
    const V v78 = v70 + v77;
    const auto v79 = v14 < v4;
    const auto v80 = v14 == v4;
    const V v81 = v80 ? v75 : v71;
    const V v82 = v79 ? v6 : v81;
    const V v83 = v63 + v82;
    const V v84 = -v83;
    const V v85 = v3 + v10;
    const V v86 = v84 / v85;
    const auto v87 = v84 == v6;
    const V v88 = v87 ? v6 : v86;
    const V v89 = v7 ? v83 : v6;
    const V v90 = v10 * v88;
    const V v91 = v7 ? v90 : v6;
    const V v92 = v89 + v91;
    const V v93 = v7 ? v6 : v90;
    const V v94 = -v93;
    const V v95 = v92 + v94;
    dx[0] = v78;
    dx[1] = v95;
    dx[2] = v58;
    dx[3] = v50;
    dr[0] = v78;
    dr[1] = v95;
    dr[2] = v58;
    dr[3] = v50;
    d[0] = v6;
    d[1] = v59;
    d[2] = v51;
    d[3] = v83;
  }
};

struct LiGRU {
  static constexpr const char* kName = "LiGRU";
  static constexpr int kGates = 2, kStates = 1, kVectors = 0, kSaved = 2;
  static constexpr bool kRecurrent = true, kReadsH = true, kSumsProducts = true;
  static constexpr bool kHasOutputGate = false;

  template <class M, class V>
  static SEQEXT_INLINE void step(const V* x, const V* r, const V* prev_state, V* next_state,
                                 V* saved) {
    const V v0 = x[0];
    const V v1 = x[1];
    const V v2 = r[0];
    const V v3 = r[1];
    const V v4 = prev_state[0];
    const V v5 = M::template constant<V>(1.0);
    const V v6 = v1 + v3;
    const V v7 = M::sigmoid(v6);
    const V v8 = v4 * v7;
    const V v9 = v5 - v7;
    const V v10 = v0 + v2;
    const V v11 = M::template constant<V>(0.0);
    const auto v12 = v10 <= v11;
    const V v13 = v12 ? v11 : v10;
    const V v14 = v9 * v13;
    const V v15 = v8 + v14;
    next_state[0] = v15;
    saved[0] = v7;
    saved[1] = v10;
  }

  template <class M, class V>
  static SEQEXT_INLINE void step_grad(const V* saved, const V* prev_state, V* d, V* dx, V* dr) {
    const V v0 = prev_state[0];
    const V v1 = M::template constant<V>(1.0);
    const V v2 = saved[0];
    const V v3 = v1 - v2;
    const V v4 = saved[1];
    const V v5 = M::template constant<V>(0.0);
    const auto v6 = v4 <= v5;
    const V v7 = v6 ? v5 : v4;
    const V v8 = d[0];
    const V v9 = v7 * v8;
    const V v10 = v3 * v8;
    const V v11 = v6 ? v5 : v10;
    const V v12 = -v9;
    const V v13 = v2 * v8;
    const V v14 = v0 * v8;
    const V v15 = v12 + v14;
    const V v16 = v2 * v3;
    const V v17 = v15 * v16;
    dx[0] = v11;
    dx[1] = v17;
    dr[0] = v11;
    dr[1] = v17;
    d[0] = v13;
  }
};

struct IndRNN {
  static constexpr const char* kName = "IndRNN";
  static constexpr int kGates = 1, kStates = 1, kVectors = 1, kSaved = 1;
  static constexpr bool kRecurrent = false, kReadsH = true, kSumsProducts = true;
  static constexpr bool kHasOutputGate = false;

  template <class M, class V>
  static SEQEXT_INLINE void step(const V* x, const V* r, const V* prev_state, V* next_state,
                                 V* saved) {
    const V v0 = x[0];
    const V v1 = prev_state[0];
    const V v2 = prev_state[1];
    const V v3 = v1 * v2;
    const V v4 = v0 + v3;
    const V v5 = M::template constant<V>(0.0);
    const auto v6 = v4 <= v5;
    const V v7 = v6 ? v5 : v4;
    next_state[0] = v7;
    saved[0] = v4;
  }

  template <class M, class V>
  static SEQEXT_INLINE void step_grad(const V* saved, const V* prev_state, V* d, V* dx, V* dr) {
    const V v0 = prev_state[0];
    const V v1 = prev_state[1];
    const V v2 = saved[0];
    const V v3 = M::template constant<V>(0.0);
    const auto v4 = v2 <= v3;
    const V v5 = d[0];
    const V v6 = v4 ? v3 : v5;
    const V v7 = v1 * v6;
    const V v8 = v0 * v6;
    dx[0] = v6;
    dr[0] = v6;
    d[0] = v7;
    d[1] = v8;
  }
};

struct MinGRU {
  static constexpr const char* kName = "MinGRU";
  static constexpr int kGates = 2, kStates = 1, kVectors = 0, kSaved = 2;
  static constexpr bool kRecurrent = false, kReadsH = true, kSumsProducts = true;
  static constexpr bool kHasOutputGate = false;

  template <class M, class V>
  static SEQEXT_INLINE void step(const V* x, const V* r, const V* prev_state, V* next_state,
                                 V* saved) {
    const V v0 = x[0];
    const V v1 = x[1];
    const V v2 = prev_state[0];
    const V v3 = M::sigmoid(v1);
    const V v4 = M::template constant<V>(1.0);
    const V v5 = v4 - v3;
    const V v6 = v2 * v5;
    const V v7 = M::template constant<V>(0.0);
    const auto v8 = v0 >= v7;
    const V v9 = M::template constant<V>(0.5);
    const V v10 = v0 + v9;
    const V v11 = M::sigmoid(v0);
    const V v12 = v8 ? v10 : v11;
    const V v13 = v3 * v12;
    const V v14 = v6 + v13;
    next_state[0] = v14;
    saved[0] = v0;
    saved[1] = v3;
  }

  template <class M, class V>
  static SEQEXT_INLINE void step_grad(const V* saved, const V* prev_state, V* d, V* dx, V* dr) {
    const V v0 = saved[0];
    const V v1 = prev_state[0];
    const V v2 = saved[1];
    const V v3 = M::template constant<V>(1.0);
    const V v4 = v3 - v2;
    const V v5 = M::template constant<V>(0.0);
    const auto v6 = v0 >= v5;
    const V v7 = M::template constant<V>(0.5);
    const V v8 = v0 + v7;
    const V v9 = M::sigmoid(v0);
    const V v10 = v6 ? v8 : v9;
    const V v11 = d[0];
    const V v12 = v10 * v11;
    const V v13 = v2 * v11;
    const V v14 = v6 ? v13 : v5;
    const V v15 = v6 ? v5 : v13;
    const V v16 = v3 - v9;
    const V v17 = v9 * v16;
    const V v18 = v15 * v17;
    const V v19 = v14 + v18;
    const V v20 = v4 * v11;
    const V v21 = v1 * v11;
    const V v22 = -v21;
    const V v23 = v12 + v22;
    const V v24 = v2 * v4;
    const V v25 = v23 * v24;
    dx[0] = v19;
    dx[1] = v25;
    dr[0] = v19;
    dr[1] = v25;
    d[0] = v20;
  }
};

}  // namespace seqext
