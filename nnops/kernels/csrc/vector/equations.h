/* cuDNN's step equations and their derivatives, on a CPU and on a GPU. Frozen: the forward ones. */

INLINE vec lstm_memory(vec i, vec f, vec g, vec c_before) { return fused(f, c_before, i * g); }
INLINE vec lstm_output(vec o, vec c) { return o * vec_tanh(c); }

/* The first gives what the candidate `n` is the tanh of. */
INLINE vec gru_reset(vec r, vec a, vec q) { return fused(r, q, a); }
INLINE vec gru_output(vec z, vec n, vec h_before) { return fused(z, h_before, (1 - z) * n); }

/* Gradients decay towards denormals, which are slow. CPUs flush those in different ways, so the
 * code does it, and early enough that the products which follow rarely meet one. */
INLINE vec flushed(vec x)
{
    return (vec)((bits)x & ~(bits)((vec)((bits)x & 0x7fffffffu) < 0x1p-90f));
}

/* From a step's record and the gradient of its h, those of each gate's `a`, and in a GRU of its `q`.
 *
 * In an LSTM `carried` is the gradient of c, which goes one step back. A GRU leaves there the part
 * of the earlier h's gradient that does not pass through R. */
INLINE void differentiate(const Mode mode, const vec *saved, vec dh, vec *carried, vec *da, vec *dq)
{
    if (mode == LSTM) {
        vec i = saved[0], f = saved[1], g = saved[2], o = saved[3], c_before = saved[4];
        vec squashed = vec_tanh(lstm_memory(i, f, g, c_before));
        vec through = fused(dh * o, fused(-squashed, squashed, splat(1)), *carried);
        da[0] = flushed(through * (g * fused(-i, i, i)));
        da[1] = flushed(through * (c_before * fused(-f, f, f)));
        da[2] = flushed(through * (i * fused(-g, g, splat(1))));
        da[3] = flushed(squashed * (dh * fused(-o, o, o)));
        *carried = flushed(through * f);
    } else if (mode == GRU) {
        vec r = saved[0], z = saved[1], n = saved[2], q = saved[3], h_before = saved[4];
        vec dn = dh * (1 - z) * fused(-n, n, splat(1));
        da[0] = dq[0] = flushed(dn * q * fused(-r, r, r));
        da[1] = dq[1] = flushed(dh * (h_before - n) * fused(-z, z, z));
        da[2] = flushed(dn);
        dq[2] = flushed(dn * r);
        *carried = flushed(dh * z);
    } else if (mode == RNN_TANH) {
        da[0] = flushed(dh * fused(-saved[0], saved[0], splat(1)));
    } else {
        da[0] = flushed(choose((bits)(saved[0] > 0), dh, splat(0)));
    }
}
