// The part of cuBLASLt that Stageline calls, from its documented meaning, in plain loops.
//
//   STANDIN_FAILING_ROWS=n  the algorithm for a product of n rows is offered, and fails when run
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID = 7, EXECUTION_FAILED = 13 };
enum { HALF = 2, TRANSA = 3, TRANSB = 4, BATCHES = 5, APART = 6, ALIGNMENT = 5 };

struct Object { int64_t type, rows, columns, pitch, attributes[16]; };

struct Matrix {  // column-major
    Object layout;
    char* data;
    bool turned;
    int64_t rows() const { return turned ? layout.columns : layout.rows; }
    int64_t columns() const { return turned ? layout.rows : layout.columns; }
    int64_t at(int64_t batch, int64_t i, int64_t j) const {
        return batch * layout.attributes[APART] + (turned ? j + i * layout.pitch : i + j * layout.pitch);
    }
    float operator[](int64_t i) const {
        return layout.type == HALF ? ((_Float16*)data)[i] : ((float*)data)[i];
    }
};

struct Product { Matrix a, b, d; float alpha; };

static void multiply(Product* p) {
    for (int64_t batch = 0; batch < p->d.layout.attributes[BATCHES]; batch++)
        for (int64_t i = 0; i < p->d.rows(); i++)
            for (int64_t j = 0; j < p->d.columns(); j++) {
                float sum = 0;
                for (int64_t k = 0; k < p->a.columns(); k++)
                    sum += p->a[p->a.at(batch, i, k)] * p->b[p->b.at(batch, k, j)];
                const int64_t to = p->d.at(batch, i, j);
                if (p->d.layout.type == HALF) ((_Float16*)p->d.data)[to] = p->alpha * sum;
                else ((float*)p->d.data)[to] = p->alpha * sum;
            }
}

#define KIND(kind)                                                                           \
    int cublasLt##kind##Destroy(Object* object) { return delete object, 0; }                 \
    int cublasLt##kind##SetAttribute(Object* object, int name, void* value, size_t size) {   \
        return memcpy(&object->attributes[name], value, size), 0;                            \
    }

extern "C" {
KIND(MatmulDesc) KIND(MatrixLayout) KIND(MatmulPreference)
int cublasLtCreate(Object** out) { return *out = new Object{}, 0; }
int cublasLtMatmulPreferenceCreate(Object** out) { return cublasLtCreate(out); }
int cublasLtMatmulDescCreate(Object** out, int compute, int scale) { return cublasLtCreate(out); }
int cublasLtMatrixLayoutCreate(Object** out, int type, int64_t rows, int64_t columns, int64_t pitch) {
    *out = new Object{type, rows, columns, pitch};
    return pitch < rows ? INVALID : 0;
}

// The "algorithm" is the alignment that it was promised.
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, Object* preference,
                                   int wanted, int64_t* result, int* found) {
    memset(result, 0, 96);
    result[0] = preference->attributes[ALIGNMENT];
    *found = 1;
    return 0;
}

int cublasLtMatmul(void*, Object* operation, float* alpha, char* a, Object* a_layout, char* b,
                   Object* b_layout, float* beta, char* c, Object* c_layout, char* d,
                   Object* d_layout, int64_t* algorithm, void* workspace, size_t room,
                   void (*stream)(void (*)(Product*), Product*)) {
    const char* failing = getenv("STANDIN_FAILING_ROWS");
    if (failing && atoi(failing) == d_layout->columns) return EXECUTION_FAILED;
    Product* p = new Product{{*a_layout, a, operation->attributes[TRANSA] != 0},
                             {*b_layout, b, operation->attributes[TRANSB] != 0},
                             {*d_layout, d, false}, *alpha};
    if (*beta != 0 || ((int64_t)a | (int64_t)b | (int64_t)d) % *algorithm
        || p->a.rows() != p->d.rows() || p->a.columns() != p->b.rows()
        || p->b.columns() != p->d.columns()) return INVALID;
    stream(multiply, p);
    return 0;
}
}
