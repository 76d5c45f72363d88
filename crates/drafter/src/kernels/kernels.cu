// The GPU twins of the kernels beside this file, which document them. Unless a kernel says otherwise, a block
// takes one row. Values are stored in bf16 and computed in f32. There is no #include, so NVRTC needs no headers.

#define KERNEL extern "C" __global__ void
#define EACH(i, count) for (size_t i = threadIdx.x; i < (count); i += blockDim.x)

constexpr unsigned THREADS = 256;
constexpr float LOWEST = -3e38f;

struct bf16 {
    unsigned short bits;

    __device__ operator float() const { return __uint_as_float(unsigned(bits) << 16); }

    // Rounds to nearest even. A NaN must stay one, or a diverged run would go unnoticed.
    __device__ void operator=(float value) {
        unsigned wide = __float_as_uint(value);
        bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    }
};

// Joins one value from each thread in a fixed order, and gives all of them the result.
template <typename Join> __device__ float across_block(float value, Join join) {
    __shared__ float values[THREADS];
    __syncthreads();
    values[threadIdx.x] = value;
    for (unsigned half = blockDim.x / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) values[threadIdx.x] = join(values[threadIdx.x], values[threadIdx.x + half]);
    }
    __syncthreads();
    return values[0];
}

__device__ float block_sum(float value) {
    return across_block(value, [](float a, float b) { return a + b; });
}

__device__ float block_max(float value) {
    return across_block(value, [](float a, float b) { return fmaxf(a, b); });
}

// The log of a softmax's denominator, over the columns for which `seen` holds.
template <typename Seen> __device__ float log_sum_exp(const bf16* x, size_t width, float scale, Seen seen) {
    float greatest = LOWEST, sum = 0;
    EACH(i, width) if (seen(i)) greatest = fmaxf(greatest, x[i] * scale);
    greatest = block_max(greatest);
    EACH(i, width) if (seen(i)) sum += expf(x[i] * scale - greatest);
    return greatest + logf(block_sum(sum));
}

__device__ float sigmoid(float x) { return 1 / (1 + expf(-x)); }

KERNEL mean_squares(float* out, const bf16* x, size_t width) {
    x += blockIdx.x * width;
    float sum = 0;
    EACH(i, width) sum += float(x[i]) * x[i];
    sum = block_sum(sum);
    if (threadIdx.x == 0) out[blockIdx.x] = sum / width;
}

KERNEL rms_norm(bf16* out, const bf16* x, const bf16* weight, const float* squares, size_t width, float epsilon) {
    size_t row = blockIdx.x * width;
    float scale = rsqrtf(squares[blockIdx.x] + epsilon);
    EACH(i, width) out[row + i] = x[row + i] * scale * weight[i];
}

KERNEL rms_norm_dx(bf16* dx, const bf16* dy, const bf16* x, const bf16* weight, const float* squares,
                   size_t width, float epsilon) {
    size_t row = blockIdx.x * width;
    float scale = rsqrtf(squares[blockIdx.x] + epsilon), along = 0;
    EACH(i, width) along += dy[row + i] * scale * weight[i] * x[row + i];
    along = block_sum(along) * scale * scale / width;
    EACH(i, width) dx[row + i] = dy[row + i] * scale * weight[i] - along * x[row + i];
}

// A thread takes one column.
KERNEL rms_norm_dw(bf16* dw, const bf16* dy, const bf16* x, const float* squares, size_t rows, size_t width,
                   float epsilon) {
    size_t column = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
    if (column >= width) return;
    float sum = 0;
#pragma unroll 16
    for (size_t row = 0; row < rows; row++) {
        sum += dy[row * width + column] * rsqrtf(squares[row] + epsilon) * x[row * width + column];
    }
    dw[column] = sum;
}

KERNEL add_into(bf16* sum, const bf16* term, size_t width) {
    size_t row = blockIdx.x * width;
    EACH(i, width) sum[row + i] = float(sum[row + i]) + term[row + i];
}

KERNEL swiglu(bf16* out, const bf16* gate_up, size_t width) {
    gate_up += blockIdx.x * 2 * width;
    EACH(i, width) out[blockIdx.x * width + i] = gate_up[i] * sigmoid(gate_up[i]) * gate_up[width + i];
}

KERNEL swiglu_backward(bf16* gate_up, const bf16* dy, size_t width) {
    gate_up += blockIdx.x * 2 * width;
    EACH(i, width) {
        float gate = gate_up[i], up = gate_up[width + i], open = sigmoid(gate), d = dy[blockIdx.x * width + i];
        gate_up[i] = d * up * open * (1 + gate * (1 - open));
        gate_up[width + i] = d * gate * open;
    }
}

KERNEL softmax(bf16* logits, size_t width) {
    logits += blockIdx.x * width;
    float total = log_sum_exp(logits, width, 1, [](size_t) { return true; });
    EACH(i, width) logits[i] = expf(logits[i] - total);
}

KERNEL cross_entropy(bf16* logits, float* results, const bf16* teacher, const unsigned* reach, size_t width,
                     size_t step, float weight) {
    logits += blockIdx.x * width;
    teacher += blockIdx.x * width;
    if (reach[blockIdx.x] <= step) {
        EACH(i, width) logits[i] = 0.0f;
        return;
    }
    float total = log_sum_exp(logits, width, 1, [](size_t) { return true; });
    float loss = 0, greatest = LOWEST, place = 0;
    EACH(i, width) {
        float logit = logits[i], wanted = teacher[i];
        if (logit > greatest) greatest = logit, place = i;
        loss += wanted * (total - logit);
        logits[i] = weight * (expf(logit - total) - wanted);
    }
    loss = block_sum(loss);
    bool has_greatest = greatest == block_max(greatest);
    place = -block_max(has_greatest ? -place : LOWEST);
    if (threadIdx.x == 0) results[2 * blockIdx.x] = loss, results[2 * blockIdx.x + 1] = place;
}

KERNEL rotate(bf16* x, const float* table, const unsigned* positions, size_t width, size_t heads,
              size_t head_dim, float sign) {
    unsigned pairs = head_dim / 2;
    table += positions[blockIdx.x] * head_dim;
    EACH(i, heads * pairs) {
        unsigned head = unsigned(i) / pairs, pair = unsigned(i) % pairs;
        bf16* first = x + blockIdx.x * width + head * head_dim + pair;
        float low = first[0], high = first[pairs], cosine = table[pair], sine = sign * table[pairs + pair];
        first[0] = low * cosine - high * sine;
        first[pairs] = high * cosine + low * sine;
    }
}

// Where column `i` of this block's row lies in a tensor of [heads, rows, width].
__device__ size_t by_head(unsigned i, unsigned width) {
    return (size_t(i / width) * gridDim.x + blockIdx.x) * width + i % width;
}

KERNEL gather_heads(bf16* out, const bf16* matrix, const unsigned* rows, size_t stride, size_t start,
                    size_t count, size_t width) {
    matrix += rows[blockIdx.x] * stride + start;
    EACH(i, count * width) out[by_head(i, width)].bits = matrix[i].bits;
}

KERNEL scatter_heads(bf16* matrix, const bf16* values, const unsigned* rows, size_t stride, size_t start,
                     size_t count, size_t width) {
    matrix += rows[blockIdx.x] * stride + start;
    EACH(i, count * width) matrix[i] = float(matrix[i]) + values[by_head(i, width)];
}

KERNEL masked_softmax(bf16* scores, const unsigned* positions, size_t queries, size_t group, size_t context,
                      size_t step, size_t window, float scale) {
    size_t width = context + step * queries, query = blockIdx.x / group % queries, position = positions[query];
    auto seen = [=](size_t key) {
        if (key >= context) return unsigned(key - context) % unsigned(queries) == query;
        return key <= position && position + step - key < window;
    };
    scores += blockIdx.x * width;
    float total = log_sum_exp(scores, width, scale, seen);
    EACH(i, width) scores[i] = seen(i) ? expf(scores[i] * scale - total) : 0.0f;
}

KERNEL softmax_backward(bf16* gradient, const bf16* weights, size_t width, float scale) {
    gradient += blockIdx.x * width;
    weights += blockIdx.x * width;
    float mean = 0;
    EACH(i, width) mean += float(gradient[i]) * weights[i];
    mean = block_sum(mean);
    EACH(i, width) gradient[i] = scale * weights[i] * (gradient[i] - mean);
}

// The whole grid strides over the tensor.
KERNEL adamw(float* weights, const bf16* gradients, size_t length, float clip, float beta1, float beta2,
             float unbias, float epsilon, float rate, float kept) {
    float *means = weights + length, *squares = means + length;
    size_t stride = size_t(gridDim.x) * blockDim.x;
    for (size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x; i < length; i += stride) {
        float gradient = gradients[i] * clip;
        float mean = means[i] = beta1 * means[i] + (1 - beta1) * gradient;
        float square = squares[i] = beta2 * squares[i] + (1 - beta2) * gradient * gradient;
        weights[i] = kept * weights[i] - rate * mean / (sqrtf(square) * unbias + epsilon);
    }
}
