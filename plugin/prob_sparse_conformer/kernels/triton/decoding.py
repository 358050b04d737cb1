"""One step of a transducer's greedy search: a kernel for each layer, and one for the choice.

B, the number of utterances, is a multiple of BLOCK_M. Only the products' inputs are rounded to the
weights' dtype: the state and the logits are fp32.
"""

import triton
import triton.language as tl


@triton.jit
def multiply(total, x, weight, K: tl.constexpr, BLOCK_K: tl.constexpr):
    """Add the product of K elements from each pointer of `x` [M, 1] and `weight` [1, N]."""
    k = tl.arange(0, BLOCK_K)
    for start in range(0, K, BLOCK_K):
        if K % BLOCK_K == 0:
            left, right = tl.load(x + start + k[None, :]), tl.load(weight + start + k[:, None])
        else:
            left = tl.load(x + start + k[None, :], start + k[None, :] < K, 0.0)
            right = tl.load(weight + start + k[:, None], start + k[:, None] < K, 0.0)
        total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
    return total


@triton.jit
def tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def lstm_kernel(
    x, x_rows, x_stride, input_weight, hidden_weight, bias, state, next_state, state_stride,
    INPUTS: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """An LSTM cell on `x[x_rows]`. A row of a state is its output [WIDTH], then its memory."""
    row = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    weight_row = column % 4 * WIDTH + tl.minimum(column // 4, WIDTH - 1)  # a unit's four gates
    x += tl.load(x_rows + row) * x_stride
    state += row * state_stride
    gates = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    gates = multiply(gates, x, input_weight + weight_row * INPUTS, INPUTS, BLOCK_K)
    gates = multiply(gates, state, hidden_weight + weight_row * WIDTH, WIDTH, BLOCK_K)
    gates += tl.load(bias + weight_row)
    even_gates, odd_gates = tl.split(tl.reshape(gates, [BLOCK_M, BLOCK_N // 4, 2, 2]))
    input_gate, candidate = tl.split(even_gates)
    forget_gate, output_gate = tl.split(odd_gates)

    unit = tl.program_id(0) * (BLOCK_N // 4) + tl.arange(0, BLOCK_N // 4)[None, :]
    memory = tl.load(state + WIDTH + tl.minimum(unit, WIDTH - 1))
    memory = tl.sigmoid(forget_gate) * memory + tl.sigmoid(input_gate) * tanh(candidate)
    next_state += row * state_stride + unit
    tl.store(next_state, tl.sigmoid(output_gate) * tanh(memory), unit < WIDTH)
    tl.store(next_state + WIDTH, memory, unit < WIDTH)


@triton.jit
def linear_kernel(
    x, x_stride, weight, bias, addend, addend_rows, output,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """`x @ weight.T + bias`. An ACTIVATION takes that plus `addend[addend_rows]`."""
    row = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    weight_row = tl.minimum(column, OUTPUTS - 1)
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    total = multiply(total, x + row * x_stride, weight + weight_row * INPUTS, INPUTS, BLOCK_K)
    total += tl.load(bias + weight_row)
    if ACTIVATION != "":
        total += tl.load(addend + tl.load(addend_rows + row) * OUTPUTS + weight_row)
    if ACTIVATION == "relu":
        total = tl.where(total < 0, 0.0, total)  # `tl.maximum` would hide a NaN
    elif ACTIVATION == "tanh":
        total = tanh(total)
    tl.store(output + row * OUTPUTS + column, total, column < OUTPUTS)


@triton.jit
def choose_kernel(
    logits, durations, rows, stops, labels, repeats, state, next_state, trace,
    LABELS: tl.constexpr, DURATIONS: tl.constexpr, BLANK: tl.constexpr, MAX_REPEATS: tl.constexpr,
    STATE_SIZE: tl.constexpr, BLOCK_LABELS: tl.constexpr, BLOCK_DURATIONS: tl.constexpr,
    BLOCK_STATE: tl.constexpr,
):  # fmt: skip
    """What `BatchedSearch.choose_labels` does without a hook, for one utterance."""
    utterance = tl.program_id(0)
    row, stop = tl.load(rows + utterance), tl.load(stops + utterance)
    repeat_count = tl.load(repeats + utterance)
    logits += utterance * (LABELS + DURATIONS)
    column = tl.arange(0, BLOCK_LABELS)
    scores = tl.load(logits + column, column < LABELS, -float("inf"))
    best, label = tl.max(scores, 0, return_indices=True)
    label = tl.minimum(label, LABELS - 1)  # after a NaN it can be any column
    probability = tl.where(row < stop, 1 / tl.sum(tl.exp(scores - best), 0), 0.0)
    if DURATIONS > 0:
        choice = tl.arange(0, BLOCK_DURATIONS)
        duration_scores = tl.load(logits + LABELS + choice, choice < DURATIONS, -float("inf"))
        durations += tl.minimum(tl.argmax(duration_scores, 0), DURATIONS - 1)
    is_emitted = (label != BLANK) & (row < stop)
    min_duration = tl.where(is_emitted & (repeat_count < MAX_REPEATS), 0, 1)
    end = tl.minimum(row + tl.maximum(tl.load(durations), min_duration), stop)

    tl.debug_barrier()  # every thread has read the counters that are overwritten below
    trace += utterance * 4
    tl.store(trace, tl.where(is_emitted, label, BLANK).to(tl.float32))
    tl.store(trace + 1, row.to(tl.float32))
    tl.store(trace + 2, end.to(tl.float32))
    tl.store(trace + 3, probability)
    tl.store(rows + utterance, end)
    tl.store(repeats + utterance, tl.where(end == row, repeat_count + 1, 0))
    if is_emitted:
        tl.store(labels + utterance, label)
        index = tl.arange(0, BLOCK_STATE)
        values = tl.load(next_state + utterance * STATE_SIZE + index, index < STATE_SIZE)
        tl.store(state + utterance * STATE_SIZE + index, values, index < STATE_SIZE)
