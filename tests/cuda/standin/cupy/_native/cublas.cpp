// cuBLAS's prototypes, so that arguments cross a real C call. The work is done in _cublas.py.
typedef long long Word;

extern "C" {
int (*standin_handler)(const char* name, const Word* arguments, int count);
}

template <class... A> static int handle_call(const char* name, A... given) {
  Word words[] = {(Word)given...};
  return standin_handler(name, words, sizeof...(A));
}

extern "C" {

int cublasCreate_v2(void** handle) { return handle_call("create", handle); }

int cublasDestroy_v2(void* handle) { return handle_call("destroy", handle); }

int cublasSetStream_v2(void* handle, void* stream) {
  return handle_call("set_stream", handle, stream);
}

int cublasSetWorkspace_v2(void* handle, void* workspace, unsigned long bytes) {
  return handle_call("set_workspace", handle, workspace, bytes);
}

int cublasSetMathMode(void* handle, int mode) { return handle_call("set_math_mode", handle, mode); }

int cublasGemmStridedBatchedEx(void* handle, int transa, int transb, int m, int n, int k,
                               const void* alpha, const void* A, int Atype, int lda,
                               long long strideA, const void* B, int Btype, int ldb,
                               long long strideB, const void* beta, void* C, int Ctype, int ldc,
                               long long strideC, int batchCount, int computeType, int algo) {
  return handle_call("gemm", handle, transa, transb, m, n, k, alpha, A, Atype, lda, strideA, B,
                     Btype, ldb, strideB, beta, C, Ctype, ldc, strideC, batchCount, computeType,
                     algo);
}
}
